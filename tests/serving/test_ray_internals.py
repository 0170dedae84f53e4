"""Each private name of Ray's that rlserve uses is still there, and still does what it is used for."""

import asyncio
import contextlib
import ipaddress
import re
from pathlib import Path

import psutil
import pytest
import ray
from ray import serve
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import ray_constants, services
from ray.serve._private import replica
from ray.serve._private.request_router.replica_wrapper import RunningReplica

import rlserve
from rlserve.config import ServeConfig
from rlserve.serving import ray_internals, rpc

PACKAGE = Path(ray_internals.__file__).parents[1]


def test_no_other_module_imports_a_private_part_of_ray_or_a_mock():
    pattern = re.compile(r"^\s*(from|import) (ray[\w.]*\._|unittest)|\bray\._", re.MULTILINE)
    assert [path.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())] == ["ray_internals.py"]


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (ray_constants, "ENABLE_RAY_CLUSTER", ray_internals.loopback_nodes),
        (services, "start_api_server", lambda: ray_internals.around_dashboard_start(contextlib.nullcontext)),
        (replica, "add_port_to_grpc_server", ray_internals.keep_replica_private),
    ],
)
def test_a_renamed_name_raises(monkeypatch, owner, name, use):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.delattr(owner, name)
    with pytest.raises(AttributeError, match=name), use():
        pass


@pytest.mark.slow
def test_a_process_connects_though_the_serve_that_it_knew_has_stopped(service, monkeypatch):
    ray.kill(stopped := ray.remote(type("Controller", (), {"check_alive": lambda _: None})).remote())
    monkeypatch.setattr(ray_internals.serve_client(), "_controller", stopped)
    with rlserve.connect() as client:
        assert client.model == service.model and "rlserve" in serve.status().applications


def test_loopback_nodes_decides_a_new_nodes_address(monkeypatch):
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda address: "the network's")
    with ray_internals.loopback_nodes():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert services.get_node_ip_address() == "the network's"


def test_the_publishers_default_resource_is_the_head_nodes():
    assert list(ServeConfig(model="org/model").publisher_resources) == [HEAD_NODE_RESOURCE_NAME]


def test_only_the_dashboard_has_a_home_with_a_cluster_file(cluster):
    def home(kind):
        [started] = ray._private.worker._global_node.all_processes[kind]
        return Path(psutil.Process(started.process.pid).environ()["HOME"])

    assert home(ray_constants.PROCESS_TYPE_RAYLET) == Path.home()
    assert home(ray_constants.PROCESS_TYPE_DASHBOARD) != Path.home()
    assert (home(ray_constants.PROCESS_TYPE_DASHBOARD) / "ray_bootstrap_config.yaml").is_file()


def test_an_address_is_spelt_as_the_clusters(cluster):
    address = ray.get_runtime_context().gcs_address
    assert ray_internals.canonical_address(f"localhost:{address.rpartition(':')[2]}") == address


def test_serve_gives_its_address_and_routes(service):
    assert service.url == "http://{}:{}".format(*ray_internals.http_address())
    assert ray_internals.route_prefixes()["rlserve"] == "/"


def test_replicas_listen_on_loopback_alone(service):
    for each in service.status()["replicas"]:
        listening = [one.laddr.ip for one in psutil.Process(each["pid"]).net_connections() if one.status == "LISTEN"]
        addresses = [ipaddress.ip_address(ip) for ip in listening]
        assert len(addresses) >= 2  # Ray's port and Serve's
        assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)


def test_a_replicas_actor_is_found_and_answers(service):
    details = ray_internals.serve_client().get_serve_details()["applications"]["rlserve"]["deployments"]
    name = details[rpc.PUBLISHER]["replicas"][0]["actor_name"]
    asyncio.run(ray_internals.ping_replica(name))
    with pytest.raises(ValueError, match="no-such-replica"):
        asyncio.run(ray_internals.ping_replica("no-such-replica"))


def test_a_direct_call_waits_for_no_acceptance(service, monkeypatch):
    handle = serve.get_deployment_handle(rpc.PUBLISHER, "rlserve").options(method_name="__repr__")
    monkeypatch.setattr(handle._init_router()._asyncio_router, "_enable_strict_max_ongoing_requests", True)
    send, accepted_first = RunningReplica.try_send_request, []

    def watched(self, request, with_rejection):
        if request.metadata.call_method == "__repr__":
            accepted_first.append(with_rejection)
        return send(self, request, with_rejection=with_rejection)

    monkeypatch.setattr(RunningReplica, "try_send_request", watched)
    handle.remote().result(timeout_s=60)
    ray_internals.direct(handle).remote().result(timeout_s=60)
    assert accepted_first == [True, False]


def test_forgetting_serve_drops_its_client_and_handles(cluster, monkeypatch):
    class Handle:
        open = True

        def shutdown(self):
            self.open = False

    client, handle = ray_internals.serve_client(), Handle()
    monkeypatch.setattr(client, "handle_cache", {"key": handle})  # the shared service's handles must stay open
    try:
        ray_internals.forget_serve()
        assert not handle.open
        assert serve.context._global_client is None
    finally:
        serve.context._set_global_client(client)
