"""With `devices`, replicas take their node's devices by file locks."""

from types import SimpleNamespace

import pytest

from rlserve.config import ServeConfig
from rlserve.errors import ConfigError
from rlserve.serving.launch import placement


def test_nodes_that_share_rays_folder_each_lock_their_own_device(tmp_path, monkeypatch):
    config = ServeConfig(model="model", replicas=2, devices=["0a/0", "0b/1"])
    monkeypatch.setattr(placement.serve, "get_replica_context", lambda: SimpleNamespace(app_name="rlserve"))
    monkeypatch.setattr(placement, "_device_locks", [])
    monkeypatch.setattr(placement, "_CLAIM_WAIT", 0.1)

    def lock_on(node):
        monkeypatch.setattr(placement, "this_node", lambda: {"NodeID": node, "RayletSocketName": tmp_path / "raylet"})
        return list(placement.lock_devices(config))

    assert lock_on("0a") == ["0"]
    assert lock_on("0b") == ["1"]
    with pytest.raises(ConfigError, match="devices to be free"):
        lock_on("0a")
