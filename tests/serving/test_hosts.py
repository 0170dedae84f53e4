"""The trainer and the workers on separate Ray nodes, each with an object store of its own."""

import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

import rlserve
from rlserve.serving.app import build
from rlserve.serving.launch.cluster import isolated
from tests.service import QUICK, Reference, Traffic, difference, eventually

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]
STORE = {"object_store_memory": 200 << 20}


@pytest.fixture
def hosts():
    with isolated():
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **STORE})
        try:
            nodes = [cluster.add_node(num_cpus=1, resources={"rollout": 1}, **STORE) for _ in range(2)]
            yield cluster, nodes
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_a_node_dies_and_a_redeployment_loses_nothing(hosts, sd3):
    cluster, nodes = hosts
    references = [Reference(seed, rank=256, alpha=300) for seed in (1, 2, 3)]  # too large to travel in a message
    settings = {"worker_resources": {"rollout": 1}, "threads": 1}
    with rlserve.launch(sd3, address=cluster.address, port=0, replicas=2, **settings) as client:

        def homes():
            return {each["node"] for each in client.status()["replicas"] if each["state"] == "ready"}

        assert homes() == {node.node_id for node in nodes}
        assert ray.get_runtime_context().get_node_id() not in homes()
        with Traffic([client] * 3, "policy", references) as traffic:
            batch = traffic.publish(client).rollout("a", n=16, **QUICK)
            assert (rlserve.score(references[1].model, batch, 0).log_prob - batch.log_probs[:, 0]).abs().max() <= 1e-5
            cluster.remove_node(nodes[0], allow_graceful=False)
            for _ in range(4):
                traffic.publish(client)
                traffic.more(4)
            eventually(lambda: homes() == {nodes[1].node_id})

            before = client.status()["replicas"]
            fewer = {"model": str(sd3), "replicas": 1, "worker_resources": {"rollout": 0.5}, "threads": 1}
            serve.run(build(fewer), name="rlserve", route_prefix="/moved")
            assert rlserve.connect().url == f"{client.url}/moved"
            traffic.more(4)
            assert client.status()["replicas"][0]["id"] != before[0]["id"]
        [image] = client.generate("a", lora="policy", seed=1, **QUICK)
        assert image.info["version"] == 6
        assert difference(image, references[2].image("a", 1)) <= 1
