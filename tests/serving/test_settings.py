"""Every setting of the service changes something that a user can see, and is refused where it couldn't.

A new field of `ServeConfig` fails the first test until it has a row here.
"""

import contextlib
import functools
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.serve.deployment import Application

from rlserve.client.connection import wait_for
from rlserve.config import GiB, ServeConfig, parse
from rlserve.diffusion.plan import make_plan, with_defaults
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import AuthenticationError, ConfigError, RLServeError
from rlserve.lora.formats import write_peft
from rlserve.protocol.messages import Lora, ModelInfo
from rlserve.serving.admission import Admission
from rlserve.serving.app import bind
from rlserve.serving.gateway import allowed_path
from rlserve.serving.http.guard import Keys, check_exposure
from rlserve.serving.launch.placement import torch_threads
from tests.diffusion.plans import PROFILE, plan
from tests.local import Local
from tests.service import QUICK, Reference
from tests.serving.http.planner import Planner
from tests.serving.in_process import TABLE, adapter, in_process
from tests.toys.case import picture

SCALING = {"max_replicas": 4}
VIDEO = replace(
    PROFILE, family="StableDiffusion3Pipeline", defaults=PROFILE.defaults | {"frames": 5}, max_input_images=3
)


def config_of(settings):
    return parse(ServeConfig, {"model": "toy"} | settings)


# Each of these gives what a user would see under some settings.
def deployments(settings, _):
    def options(app):
        part = app._bound_deployment
        inner = [*part.init_args, *(each for arg in part.init_args if isinstance(arg, dict) for each in arg.values())]
        scaling = part._deployment_config.autoscaling_config
        own = part.num_replicas, part.ray_actor_options, part._deployment_config.health_check_period_s, repr(scaling)
        bundles = part._replica_config.placement_group_bundles
        return [own, bundles, *(options(each) for each in inner if isinstance(each, Application))]

    return options(bind(config_of({"gpus_per_replica": 0} | settings), ModelInfo(PROFILE, TABLE)))


def planned(settings, _):
    config, photos = config_of(settings), [[picture(seed, 8, 8) for seed in range(2)]]
    request = parse(ImageRequest, {"prompts": "a fox", "n": 2, "steps": 2, "input_images": photos})
    return make_plan(request, with_defaults(VIDEO, config), config).sampling


def drafted(settings, _):
    request = parse(RolloutRequest, {"prompts": "a fox", "steps": 4, "window": [0], "draft": True})
    return make_plan(request, PROFILE, config_of(settings)).draft


def admitted(settings, _):
    with Admission(config_of(settings)).admit(plan(n=2)):
        return "admitted"


def over_http(settings, world):
    app = world.planner.app
    app.state.config = config_of(settings)
    return world.planner.post(json={"prompts": "a"}, headers={"Host": "rl.example.org"}).status_code


def keyed(settings, _):
    with contextlib.suppress(AuthenticationError):
        return Keys.of(config_of(settings)).may_manage(b"Bearer second")


def body_read(settings, _):
    return Planner(**settings).post(json={"prompts": "a fox"}).status_code


def exposed(settings, _):
    return check_exposure("0.0.0.0", config := config_of(settings), Keys.of(config))


def by_path(settings, world):
    return allowed_path(str(world.style), config_of(settings).lora_dirs)


def threads(settings, _):
    return torch_threads(config_of(settings), {"Resources": {"CPU": 1}})


def published(settings, world):
    with pytest.MonkeyPatch.context() as patch, in_process(world.folder(), patch, **settings) as service:
        client = service.connect()
        for name in "ab":
            client.publish(name, adapter(ord(name)))
            client.pin(name)
        wait_for(service.publisher.hold("key", Lora(name="a")))
        versions = service.publisher._versions
        versions._clock = lambda clock=versions._clock: clock() + 30
        versions.sweep()
        weights = []
        service.gateway.record.hear = lambda answered: weights.extend(scale for _, scale in answered.versions)
        wait_for(service.gateway.sample(ImageRequest(prompts="a"), (Lora(),), "key"))
        return "hold/key" in versions.leases, weights


def sampled(settings, world):
    with Local(world.sd3, **settings) as local:
        for _ in range(2):
            batch = local.rollout("a", n=2, seed=0, lora=world.lora, **QUICK | {"steps": 2})
        counts = local.engine.counts
        return batch.states.double().sum().item(), counts["forward_passes"], counts["prompt_cache_hits"]


# setting: (what shows its effect, a value, the other settings that it needs)
EFFECTS = {
    "defaults": (planned, {"guidance_scale": 2}, {}),
    "draft": (drafted, {"stride": 3}, {}),
    "replicas": (deployments, 2, {}),
    "max_replicas": (deployments, 2, {}),
    "upscale_delay": (deployments, 1, SCALING),
    "downscale_delay": (deployments, 1, SCALING),
    "rewards": (deployments, {"red": "color:red"}, {}),
    "gpus_per_replica": (deployments, 0.5, {}),
    "cpus_per_replica": (deployments, 2, {}),
    "worker_resources": (deployments, {"pool": 1}, {}),
    "publisher_resources": (deployments, {"disk": 1}, {}),
    "stall_timeout": (deployments, 1, {}),
    "parallel": (deployments, {"weights": 2}, {}),
    "threads": (threads, 3, {}),
    "dtype": (sampled, "bfloat16", {}),
    "lora_dtype": (sampled, "bfloat16", {}),
    "autocast": (sampled, "bfloat16", {}),
    "deterministic": (sampled, True, {}),
    "max_batch_size": (sampled, 1, {}),
    "prompt_cache_bytes": (sampled, 0, {}),
    "lora_dirs": (by_path, ["/"], {}),
    "lora_path": (published, "STYLE", {}),
    "lora_scale": (published, 0.5, {"lora_path": "STYLE"}),
    "lora_backend": (published, "distill", {"lora_path": "STYLE"}),
    "max_lora_rank": (published, 1, {"compile": True}),
    "max_cpu_loras": (published, 1, {}),
    "max_device_lora_bytes": (published, 1, {}),
    "max_adapter_bytes": (published, 1, {}),
    "max_adapters": (published, 1, {}),
    "request_timeout": (published, 1e-6, {}),
    "lease_seconds": (published, 20, {}),
    "api_key": (keyed, "first", {}),
    "generate_key": (keyed, "second", {"api_key": "first"}),
    "allow_unauthenticated": (exposed, True, {}),
    "allowed_hosts": (over_http, ["rl.example.org"], {}),
    "max_body_bytes": (body_read, 1, {}),
    "max_samples": (planned, 1, {}),
    "max_pixels": (planned, 1, {}),
    "max_video_pixels": (planned, 1, {}),
    "max_input_pixels": (planned, 1, {}),
    "max_input_images": (planned, 1, {}),
    "max_steps": (planned, 1, {}),
    "max_prompt_length": (planned, 1, {}),
    "max_trajectory_bytes": (planned, 1, {}),
    "max_queued_samples": (admitted, 1, {}),
    "max_queued_bytes": (admitted, 1, {}),
}
# Their effects take a cluster, a Hub, a compiler or a GPU to see. These tests have one.
ELSEWHERE = {
    **dict.fromkeys(("model", "revision", "allow_other_model", "startup_timeout"), "serving/test_one_model.py"),
    **dict.fromkeys(("host", "port"), "serving/launch/test_deployed.py"),
    **dict.fromkeys(("name", "state_dir"), "serving/test_recovery.py"),
    **dict.fromkeys(("address", "route_prefix"), "serving/test_hosts.py"),
    "variant": "diffusion/test_model_files.py",
    "dashboard": "serving/launch/test_starting.py",
    "devices": "serving/launch/test_devices.py",
    "page_samples": "serving/page/test_record.py",
    "compile": "engine/test_compiled.py",
    "cuda_graphs": "engine/test_stacks.py",
    "offload": "diffusion/test_offload.py",
}


def test_every_setting_has_a_row():
    assert sorted([*EFFECTS, *ELSEWHERE]) == sorted(ServeConfig.model_fields)
    for name, path in ELSEWHERE.items():
        assert re.search(rf"\b{name}\b", (Path(__file__).parents[1] / path).read_text()), name


@pytest.fixture(scope="module")
def see(sd3, tmp_path_factory):
    """Gives what a probe shows under some settings: its result, or its error."""
    world = SimpleNamespace(sd3=sd3, lora=Reference(1).model, planner=Planner())
    world.folder = functools.partial(tmp_path_factory.mktemp, "settings")
    write_peft(adapter(1), style := world.folder())
    world.style, seen = style, {}

    def see(probe, settings):
        if (key := (probe, repr(settings))) not in seen:
            try:
                seen[key] = probe({name: style if each == "STYLE" else each for name, each in settings.items()}, world)
            except RLServeError as error:
                seen[key] = error
        return seen[key]

    return see


@pytest.mark.slow
@pytest.mark.parametrize("name", EFFECTS)
def test_a_setting_has_an_effect_and_is_refused_without_what_it_needs(see, name):
    probe, value, needs = EFFECTS[name]
    without, given = see(probe, needs), see(probe, needs | {name: value})
    assert not isinstance(given, ConfigError)
    assert not (isinstance(without, RLServeError) and isinstance(given, RLServeError))
    assert given != without
    if needs:
        with pytest.raises(ConfigError, match=name):
            Keys.of(config_of({name: value}))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"upscale_delay": 1, "replicas": 2, "max_replicas": 2}, "upscale_delay"),
        ({"max_trajectory_bytes": 6 * GiB}, "max_queued_bytes"),
        ({"compile": True, "offload": "blocks"}, "compile"),
        ({"devices": ["0f/cpu"], "gpus_per_replica": 1}, "gpus_per_replica"),
        ({"devices": ["0f/cpu"], "max_replicas": 2}, "max_replicas"),
        ({"allowed_hosts": "https://rl.example.org"}, "allowed_hosts"),
    ],
)
def test_a_setting_that_another_would_undo_is_refused(settings, named):
    with pytest.raises(ConfigError, match=named):
        config_of(settings)
