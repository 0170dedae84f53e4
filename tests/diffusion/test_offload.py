"""The setting `offload`: where weights lie, and that results don't change by a bit."""

import contextlib

import pytest
import torch
from diffusers.hooks.group_offloading import ModuleGroup
from peft import get_peft_model_state_dict

from rlserve.config import ServeConfig
from rlserve.diffusion import models
from rlserve.diffusion.loading import offload as offloading
from rlserve.diffusion.loading.memory import weigh
from rlserve.errors import ConfigError, SampleError
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.diffusion.zoo import CASES, FAMILIES, MORE_FAMILIES, PROMPTS, Zoo, adapt, options
from tests.local import Local
from tests.service import eventually
from tests.toys.case import Case

BOTH = ("text_encoders", "blocks")
TWO = "wan-a14b"
RARE = [pytest.mark.slow, pytest.mark.not_in_ci]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    with contextlib.closing(Zoo(tmp_path_factory.mktemp("zoo"))) as zoo:
        yield zoo


class Away:
    """On a CPU a move does nothing. Here, weights that are in host memory read as NaN, so using one shows."""

    def __init__(self):
        self.kept = {}
        self.fetched = []

    def leave(self, module):
        for weight in module.parameters():
            self.kept.setdefault(weight, weight.data)
            weight.data = torch.full_like(weight, torch.nan)

    def fetch(self, module):
        self.fetched.append(module)
        for weight in module.parameters():
            weight.data = self.kept.pop(weight, weight.data)

    def follow_blocks(self, monkeypatch, blocks):
        monkeypatch.setattr(ModuleGroup, "onload_", lambda group: self.fetch(*group.modules))
        monkeypatch.setattr(ModuleGroup, "offload_", lambda group: self.leave(*group.modules))
        for block in blocks:
            self.leave(block)


def networks(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def adapters(local, kind):
    """DoRA, which reads the base weights, on every linear layer of the denoisers; and one on the text encoder."""
    table, pipe = local.manager.table, toys.pipeline(kind)
    found = [read_adapter(adapt(pipe, alpha=3, targets="all-linear", use_dora=True), table=table)]
    if kind != "unet":
        layers = ["q", "v"] if kind == "chroma" else CASES.get(kind, Case).text_layers
        state = get_peft_model_state_dict(toys.add_lora(pipe.text_encoder, targets=layers))
        state = {key.replace("base_model.model.", "text_encoder."): value for key, value in state.items()}
        found.append(read_adapter(state, config={"r": 4, "lora_alpha": 64}, table=table))
    return found


def results(local, kind, loras):
    if local.engine.profile.schedule is None:
        return [local.images(PROMPTS[:1], lora=lora, seed=3, **options(kind)) for lora in loras]
    batches = [local.rollout(PROMPTS[:1], lora=lora, n=2, seed=3, window=[0, 1], **options(kind)) for lora in loras]
    return [(each.pixels, each.states, each.log_probs) for each in batches]


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def sleep(local):
    eventually(lambda: local.engine.idle)
    local.engine.sleep()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "sd3",
        pytest.param("chroma", marks=pytest.mark.slow),  # it has no family, and runs its own loop
        *(pytest.param(kind, marks=RARE) for kind in FAMILIES if kind != "sd3"),
        *(pytest.param(*each.values, marks=[*each.marks, *RARE * (each.id != TWO)]) for each in MORE_FAMILIES),
    ],
)
def test_blocks_are_used_only_while_fetched_and_give_the_same_bits(zoo, kind, monkeypatch):
    plain = zoo.engine(kind, deterministic=True)
    loras = adapters(plain, kind)
    expected = results(plain, kind, loras)
    offload = ("blocks",) if kind == "unet" else BOTH
    with Local(zoo.folder(kind), deterministic=True, offload=offload) as local:
        parts = networks(local.family.pipeline)
        blocks = {name: offloading.offloaded_blocks(name, part, offload) for name, part in parts.items()}
        assert not blocks.pop("vae", None)
        away = Away()
        away.follow_blocks(monkeypatch, [block for each in blocks.values() for block in each])
        assert_same(results(local, kind, loras), expected)
        assert all(set(each) & set(away.fetched) for each in blocks.values())
        sleep(local)
        local.engine.wake()
        assert_same(results(local, kind, loras[-1:]), expected[-1:])


@pytest.mark.slow
def test_two_denoisers_take_turns_and_survive_a_move_that_fails(zoo, monkeypatch):
    plain = zoo.engine(TWO, deterministic=True)
    loras = adapters(plain, TWO)[:1]
    expected = results(plain, TWO, loras)
    with Local(zoo.folder(TWO), deterministic=True, offload=["idle_denoiser"]) as local:
        away, host, faults = Away(), object(), [RuntimeError("the copy failed")]

        def move(module, device):
            if device is not host and faults:
                raise faults.pop()
            (away.leave if device is host else away.fetch)(module)

        monkeypatch.setattr(offloading, "HOST", host)
        monkeypatch.setattr(offloading, "move", move)
        with pytest.raises(SampleError, match="the copy failed"):
            results(local, TWO, loras)
        assert_same(results(local, TWO, loras), expected)
        pipeline = local.family.pipeline
        assert set(away.fetched) == {pipeline.transformer, pipeline.transformer_2}
        assert set(away.kept) == set(pipeline.transformer.parameters())  # the last step was the other's


@pytest.mark.parametrize(
    ("kind", "offload"),
    [
        ("sd3", BOTH),
        pytest.param("sd15", ("blocks",), marks=pytest.mark.slow),
        pytest.param(TWO, ("text_encoders", "idle_denoiser"), marks=pytest.mark.slow),
    ],
)
def test_loading_sends_to_the_device_only_what_the_estimate_says(zoo, kind, offload, monkeypatch):
    """The meta device stands for a GPU. Nothing can come back from it, so no weight has passed through it."""
    monkeypatch.setattr(torch, "meta", torch.cpu, raising=False)  # diffusers asks for the device's module
    config = ServeConfig(model=str(zoo.folder(kind)), offload=offload)
    pipeline = models.load_for_replica(config, torch.bfloat16, torch.device("meta"), asleep=False).pipeline
    estimate = weigh(config.model, torch.bfloat16, offload=offload)

    def nbytes(module, device):
        tensors = [*module.parameters(), *module.buffers()]
        return sum(tensor.nbytes for tensor in tensors if tensor.device.type == device)

    for name, network in networks(pipeline).items():
        largest = max((nbytes(each, "cpu") for each in offloading.offloaded_blocks(name, network, offload)), default=0)
        tied = estimate.components[name] - nbytes(network, "cpu") - nbytes(network, "meta")  # a move to meta unties
        assert nbytes(network, "meta") + tied + largest == estimate.on_device[name]
        stays = name == "vae" or (kind, name) in [("sd15", "text_encoder"), (TWO, "transformer")]
        assert (nbytes(network, "cpu") == 0) == stays


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("unet", {"offload": ["text_encoders"]}, "needs a text encoder"),
        ("unet", {"offload": ["idle_denoiser"]}, "needs two denoisers.*blocks"),
        pytest.param(
            "chroma",
            {"deterministic": True, "compile": True},
            "without a family, compiled kernels",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(zoo, kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        Local(zoo.folder(kind), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("offload", [(), pytest.param(("text_encoders", "idle_denoiser"), marks=pytest.mark.slow)])
def test_sleep_and_wake_keep_float32_layers(zoo, offload):
    with Local(zoo.folder(TWO), dtype="bfloat16", offload=offload) as local:
        parts = networks(local.family.pipeline)
        before = {name: {key: each.clone() for key, each in part.state_dict().items()} for name, part in parts.items()}
        sleep(local)
        local.engine.wake()
        assert_same({name: dict(part.state_dict()) for name, part in parts.items()}, before)  # dtypes too
    for name in ("transformer", "transformer_2"):
        assert parts[name].scale_shift_table.dtype == parts[name].rope.freqs_cos.dtype == torch.float32
        assert parts[name].proj_out.weight.dtype == torch.bfloat16
    assert parts["vae"].dtype == torch.float32


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "offload"),
    [
        ("sd3", BOTH),
        pytest.param("chroma", BOTH, marks=pytest.mark.not_in_ci),
        pytest.param(TWO, BOTH, marks=pytest.mark.not_in_ci),
        (TWO, ("text_encoders", "idle_denoiser")),
    ],
)
def test_on_cuda_offloaded_weights_stay_off_the_gpu(zoo, kind, offload):
    def on_gpu(local):
        return sum(each.nbytes for part in parts(local) for each in part.parameters() if each.is_cuda)

    def parts(local):
        return networks(local.family.pipeline).values()

    settings = {"dtype": "bfloat16", "deterministic": True}
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with Local(zoo.folder(kind), "cuda", **settings) as plain:
        whole, weights = torch.cuda.max_memory_allocated() - start, on_gpu(plain)
        loras = adapters(plain, kind)
        expected = results(plain, kind, loras)
        sleep(plain)

    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with Local(zoo.folder(kind), "cuda", offload=offload, **settings) as local:
        resident = on_gpu(local)
        assert resident < weights
        assert torch.cuda.max_memory_allocated() - start <= whole - (weights - resident)
        for _ in range(2):
            assert_same(results(local, kind, loras), expected)
            assert on_gpu(local) == resident
            sleep(local)
            assert on_gpu(local) == 0
            local.engine.wake()
