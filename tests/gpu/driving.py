"""What drives an engine on the GPU: a trainer beside it, and a wait until it is idle."""

import torch

from tests.diffusion import zoo
from tests.loading import load_denoisers
from tests.service import eventually


def settle(local):
    decoder = getattr(local.engine, "_decoder", None)  # a model without a family has none
    eventually(lambda: local.engine.idle and not (decoder and decoder.busy))


def trainer(folder, **lora):
    models = load_denoisers(str(folder), torch.bfloat16)
    return zoo.adapt_denoisers(models if len(models) > 1 else next(iter(models.values())), "cuda", **lora)
