"""A service, its replicas and its state folder keep to one model."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import rlserve
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.errors import ConfigError
from rlserve.serving.publisher.store import ModelRecord, accept_model
from tests import toys
from tests.hub import REPO, Hub
from tests.service import QUICK, Reference, difference, eventually, free_port, kill

FIRST = ModelIdentity("lab/model", "a" * 40, None, weights="1" * 32, configs="2" * 32)
OTHER_WEIGHTS, OTHER_CONFIGS = replace(FIRST, revision="b" * 40, weights="3" * 32), replace(FIRST, configs="4" * 32)


@pytest.mark.parametrize("other", [OTHER_WEIGHTS, OTHER_CONFIGS])
@pytest.mark.parametrize("may_change", [False, True])
def test_a_replica_that_disagrees_with_the_first_is_refused(other, may_change):
    record = accept_model(None, ModelRecord(FIRST, "monday"), may_change)
    assert accept_model(record, ModelRecord(replace(FIRST, model="/a/copy"), "monday"), may_change) == record
    with pytest.raises(ConfigError, match="Give every node the same files"):
        accept_model(record, ModelRecord(other, "monday"), may_change)


def test_a_later_start_takes_other_weights_only_when_allowed():
    record = ModelRecord(FIRST, "monday")
    assert accept_model(record, ModelRecord(OTHER_CONFIGS, "friday"), False).identity == OTHER_CONFIGS
    assert accept_model(record, ModelRecord(OTHER_WEIGHTS, "friday"), True).identity == OTHER_WEIGHTS
    with pytest.raises(ConfigError, match=f"at revision {FIRST.revision}.*allow_other_model"):
        accept_model(record, ModelRecord(OTHER_WEIGHTS, "friday"), False)


def save_tuned(folder):
    pipe = toys.pipeline("sd3")
    pipe.transformer.proj_out.weight.data *= -1
    pipe.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_another_checkpoint_of_the_same_shapes_never_serves_unasked(launch, references, tmp_path):
    model, state = toys.save("sd3", tmp_path / "model"), tmp_path / "state"
    with launch(model, name="one-model", state_dir=state) as client:
        policy = client.publish("policy", references[0].model)
        save_tuned(model)
        kill("one-model", "Worker")
        with pytest.raises(rlserve.errors.DeadlineError):
            policy.generate("a", timeout=1, **QUICK)
        eventually(lambda: "same files" in (client.status()["model_error"] or ""))
        toys.save("sd3", model)
        assert difference(policy.generate("a", seed=1, **QUICK)[0], references[0].image("a", 1)) <= 1

    other = save_tuned(tmp_path / "other")
    with pytest.raises(ConfigError, match="the state folder holds adapters for"):
        launch(other, state_dir=state)
    with launch(other, state_dir=state, allow_other_model=True) as client:
        assert client.policy("policy").digest == policy.digest
    assert json.loads((state / "rlserve.json").read_text())["model"]["identity"]["model"] == str(other)


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.not_in_ci
def test_a_slow_download_shows_and_a_restarted_replica_keeps_its_revision(sd3, tmp_path):
    """The download alone takes longer than startup_timeout."""
    port, log = free_port(), tmp_path / "log"
    with Hub() as hub, log.open("w") as output:
        commit = hub.push(sd3)
        hub.slow["transformer/diffusion_pytorch_model.safetensors"] = 70
        (tmp_path / "sitecustomize.py").write_text(  # the toy's weights are smaller than one of the library's chunks
            "import huggingface_hub.constants\nhuggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 1024\n"
        )
        paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "PYTHONPATH": paths}
        command = ["serve", REPO, "--port", str(port), "--no-dashboard", "--startup-timeout", "60"]
        server = subprocess.Popen(
            [sys.executable, "-m", "rlserve", *command], env=os.environ | variables, stdout=output, stderr=output
        )
        try:
            eventually(lambda: "is serving" in log.read_text() or server.poll() is not None, 400)
            assert server.poll() is None and f"Downloading {REPO}" in log.read_text(), log.read_text()
            hub.push(save_tuned(tmp_path / "tuned"))
            with rlserve.connect(f"http://127.0.0.1:{port}") as client:
                assert client.status()["revision"] == commit
                os.kill(client.status()["replicas"][0]["pid"], signal.SIGKILL)
                assert difference(client.generate("a", seed=1, **QUICK)[0], Reference().image("a", 1)) <= 1
        finally:
            server.terminate()
            server.wait(120)
