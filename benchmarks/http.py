"""What HTTP adds to an image request, against an empty request through two Serve deployments."""

import httpx
import torch
from ray import serve

import rlserve
from benchmarks.measure import agree, compare, in_turns, timed
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.local import Local
from tests.service import decoded, difference


def empty_application():
    class Back:
        async def __call__(self):
            return ""

    class Front:
        def __init__(self, back):
            self.back = back

        async def __call__(self, request):
            return await self.back.remote()

    options = {"ray_actor_options": {"num_cpus": 0}, "logging_config": {"enable_access_log": False}}
    return serve.deployment(Front, **options).bind(serve.deployment(Back, **options).bind())


def run(folder, args):
    toys.save("unet", folder)
    adapter, threads = read_adapter(toys.add_lora(toys.pipeline("unet").unet)), torch.get_num_threads()
    torch.set_num_threads(1)
    with (
        rlserve.launch(folder, port=0, threads=1, gpus_per_replica=0) as client,
        Local(folder) as local,
        httpx.Client() as http,
    ):
        client.publish("policy", adapter)
        serve.run(empty_application(), name="empty", route_prefix="/empty")
        body = {"prompt": "", "seed": 0, "num_inference_steps": 1, "lora": {"name": "policy"}}

        def over_http():
            return http.post(f"{client.url}/v1/images/generations", json=body).raise_for_status()

        def direct():
            return local.images(None, lora=adapter, seed=0, steps=1)

        agree("the images", difference(decoded(over_http().json()["data"][0]), direct()[0].permute(1, 2, 0)), 0)
        calls = {
            "http": over_http,
            "engine": direct,
            "empty": lambda: http.post(f"{client.url}/empty").raise_for_status(),
        }
        seconds = in_turns({name: lambda _, c=call: timed(c) for name, call in calls.items()}, 60 * args.rounds, 50)
        seconds["added"] = [whole - engine for whole, engine in zip(seconds["http"], seconds["engine"], strict=True)]
        compare(seconds, "added", "empty", "≤ 2")
        serve.delete("empty")
    torch.set_num_threads(threads)
