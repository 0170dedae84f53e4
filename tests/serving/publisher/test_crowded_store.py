"""More full weights than the object store holds, on a real service. The rules are in `test_full_weights_store`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rlserve
from rlserve.serving import ray_internals
from rlserve.serving.launch.cluster import private
from tests import toys
from tests.diffusion.weights import tune
from tests.service import Reference, difference

pytestmark = [pytest.mark.slow, pytest.mark.own_ray, pytest.mark.not_in_ci]
SIZE = {"num_attention_heads": 6, "attention_head_dim": 56}  # 30 MB
SMALL = {"steps": 1, "max_sequence_length": 16, "guidance_scale": 1, "height": 16, "width": 16}


def test_three_versions_in_a_store_for_two_are_all_answered(tmp_path):
    model, expected = toys.save("sd3", tmp_path, **SIZE), {}
    (reference := Reference()).pipeline = toys.pipeline("sd3", **SIZE)
    nbytes = sum(each.nbytes for each in reference.pipeline.transformer.state_dict().values())
    try:
        with (
            private(dashboard=False, num_cpus=2, object_store_memory=int(3.17 * nbytes)),
            rlserve.launch(model, port=0, threads=1) as client,
            ThreadPoolExecutor(4) as pool,
        ):
            expected[None] = reference.image("a", 0, **SMALL)
            for seed, name in enumerate("abc"):
                client.publish(name, tune(reference.pipeline.transformer, seed), full=True)
                expected[name] = reference.image("a", 0, **SMALL)
            asked = {
                name: pool.submit(client.generate, "a", lora=name, n=256, seed=0, timeout=90, **SMALL)
                for name in ("a", "b", "c", None)
            }
            for name, future in asked.items():
                assert len(images := future.result()) == 256
                assert difference(images[0], expected[name]) <= 1
    finally:
        ray_internals.forget_serve()
