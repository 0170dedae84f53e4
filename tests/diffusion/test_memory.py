"""The memory estimate, against pipelines that are really loaded, and the shipped configs against the estimate."""

import functools
import math
import re
from pathlib import Path

import diffusers
import pytest
import torch

from rlserve.cli import main
from rlserve.config import GiB, MiB
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.models import inspect_model
from rlserve.training.config import load_config
from tests import toys
from tests.checkout import serve_configs, stated
from tests.diffusion import architectures
from tests.diffusion.zoo import loaded_bytes, nbytes
from tests.training.jobs import ON_SEVERAL_GPUS, SHIPPED

CONFIGS = Path(__file__).parents[2] / "configs"
FOR_CPUS = "demo", "compressibility", "frog"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return functools.cache(lambda model: architectures.save(model, tmp_path_factory.mktemp("configs")))


@pytest.mark.slow
@pytest.mark.parametrize("kind", toys.BUILDERS)
def test_the_estimate_is_the_bytes_of_the_loaded_pipeline(kind, tmp_path):
    """In float16, T5 keeps some layers in float32, and SDXL its whole VAE."""
    model = toys.save(kind, tmp_path)
    for dtype in (torch.bfloat16, torch.float16):
        assert weigh(str(model), dtype).components == loaded_bytes(model, dtype)


def test_layers_that_diffusers_keeps_in_float32_count_so(sd3, monkeypatch):
    plain = weigh(str(sd3), torch.bfloat16).components
    monkeypatch.setattr(diffusers.SD3Transformer2DModel, "_keep_in_fp32_modules", ["time_text_embed", "norm"])
    kept = weigh(str(sd3), torch.bfloat16).components
    assert kept == loaded_bytes(sd3, torch.bfloat16)
    assert kept["transformer"] > plain["transformer"]


@pytest.mark.slow
def test_check_needs_no_adapter_and_says_what_it_leaves_out(real, capsys):
    model = real("stable-diffusion-v1-5/stable-diffusion-v1-5")
    assert main(["check", "--model", model, "--dtype", "float32"]) == 0
    said = capsys.readouterr().out
    assert re.search(r"^unet +3\.2 GiB$", said, re.MULTILINE)  # 860 million values
    assert re.search(r"^safety_checker +1\.1 GiB$", said, re.MULTILINE)  # 304 million
    assert "Activations aren't counted" in said
    assert main(["check", "--model", model, "--dtype", "float16"]) == 0
    assert re.search(r"^unet +1\.6 GiB$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.slow
def test_check_counts_an_adapter_as_published(sd3, tmp_path, capsys):
    model = toys.add_lora(toys.pipeline("sd3").transformer, rank=2048).to(torch.bfloat16)
    model.save_pretrained(tmp_path)
    size = nbytes(each for each in model.parameters() if each.requires_grad) / MiB
    assert main(["check", str(tmp_path), "--model", str(sd3)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"adapter {size:.1f} MiB total" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "gibibytes"),
    [
        ("stabilityai/stable-diffusion-3.5-large", 25.6),
        ("black-forest-labs/FLUX.1-dev", 31.5),
        ("Qwen/Qwen-Image", 53.7),
    ],
)
def test_real_models_have_their_known_sizes(real, model, gibibytes):
    """Those are sums of rounded parameter counts. They leave out buffers, which are 0.17 GiB in SD3.5-large."""
    weights = weigh(real(model), torch.bfloat16)
    assert sum(weights.components.values()) / GiB == pytest.approx(gibibytes, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [path for path in sorted(SHIPPED.glob("*.yaml")) if path.stem not in (*FOR_CPUS, *ON_SEVERAL_GPUS)],
    ids=lambda path: path.stem,
)
def test_a_training_config_fits_the_gpu_that_it_names(real, path):
    config = load_config(path)
    weights = weigh(real(config.model), getattr(torch, config.dtype))
    endings = tuple(f".{target}" for target in config.lora.targets)
    layers = inspect_model(real(config.model))[1].layers.items()
    shapes = [shape for name, shape in layers if f".{name}".endswith(endings) and not name.startswith("text_encoder")]
    adapter = 4 * sum(config.lora.rank * (outputs + math.prod(inputs)) for outputs, *inputs in shapes)
    # The trainer holds the float32 adapter, its gradients and AdamW's two moments.
    trainer = sum(weights.components[name] for name in weights.denoisers) + 4 * adapter
    needs = [sum(weights.on_device.values()) + adapter, trainer]
    sizes, gpu = stated(path)
    assert sizes == [round(each / GiB, 1) for each in needs]
    assert (max(needs) if config.connect else sum(needs)) < 0.8 * gpu


@pytest.mark.slow
@pytest.mark.parametrize("file", ["serve/gpu-host.yaml", "serve/cluster.yaml", "kuberay/rayservice.yaml"])
def test_a_serve_config_fits_the_gpu_that_it_names(real, file):
    args = serve_configs()[Path(file).name]["applications"][0]["args"]
    need = sum(weigh(real(args["model"]), getattr(torch, args["dtype"])).on_device.values())
    sizes, gpu = stated(CONFIGS / file)
    assert sizes == [round(need / GiB, 1)]
    assert need < 0.8 * gpu
