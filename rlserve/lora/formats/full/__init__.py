"""Full weights, from wherever they are, as a stream of named tensors."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any

import torch

from rlserve.errors import AdapterError
from rlserve.lora.table import LayerTable, denoiser_roots
from rlserve.lora.whole.table import denoiser_tensors


def named_tensors(source: Any, table: LayerTable, timeout: float) -> Generator[tuple[str, torch.Tensor], None, None]:
    """The denoisers' tensors. Each is valid until the next is asked for. The caller closes the generator."""
    if isinstance(source, Mapping):
        yield from source.items()
    elif isinstance(source, torch.nn.Module) or not isinstance(source, Iterable):
        yield from denoiser_tensors(denoiser_roots(source)).items()
    elif isinstance(source, str):
        raise AdapterError("full weights can't be read from a path yet")
    else:
        yield from source
