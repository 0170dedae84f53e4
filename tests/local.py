"""The engine without Ray, behind the client's arguments."""

import tempfile
from pathlib import Path

from rlserve.config import ServeConfig, parse
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.engine import load_engine
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import Scaled
from rlserve.weights.value import Weights


class Local:
    def __init__(self, model, device="cpu", **settings):
        self.config = ServeConfig(model=str(model), **settings)
        self.engine = load_engine(self.config, device)
        self.family, self.manager = self.engine.executor.family, self.engine.executor.manager

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()

    def submit(self, kind, prompts, lora=None, scale=1.0, **options):
        """`lora` is a `Weights`, or anything that `publish` takes. Gives a future."""
        plan = make_plan(parse(kind, {"prompts": prompts, **options}), self.engine.profile, self.config)
        if lora is not None and not isinstance(lora, Weights):
            lora = read_adapter(lora, table=self.manager.table)
        return self.engine.submit(plan, () if lora is None else (Scaled(lora, scale),))

    def together(self):
        """Requests submitted inside this block reach the engine in the same step."""
        return self.engine._changed

    def rollout(self, prompts, **options):
        return self.submit(RolloutRequest, prompts, **options).result(600)

    def images(self, prompts, **options):
        """uint8 [N, 3, H, W], or [N, T, 3, H, W] from a video model."""
        return self.submit(ImageRequest, prompts, **options).result(120).pixels


def watch(local, change=lambda prediction, number: prediction):
    """Records each forward pass's number of rows, and lets `change` replace its prediction."""
    sizes, predict = [], local.family.predict

    def watched(model, latents, *rest):
        sizes.append(len(latents))
        return change(predict(model, latents, *rest), len(sizes))

    local.family.predict = watched
    return sizes


def to_bytes(batch):
    with tempfile.TemporaryDirectory() as folder:
        batch.save(path := Path(folder) / "batch.safetensors")
        return path.read_bytes()
