"""An adapter as `read_adapter` gives it, and which of a pipeline's two denoisers it is for.

On the wrong denoiser an adapter would bind all the same, so a source that doesn't say which one it means is refused.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rlserve.errors import AdapterError
from rlserve.weights.keys import BY_DENOISER, SECOND_DENOISER, TWO_DENOISERS, component
from rlserve.weights.value import Branches, LayerSpec, Weights

# In the metadata of rlserve's files, this key says which denoiser the layers without a prefix belong to.
DENOISER_KEY = "rlserve_denoiser"
FIRST, SECOND = "first", "second"


@dataclass(frozen=True, eq=False)
class Adapter(Weights):
    """An adapter's weights, and what their reader knows about the source."""

    branches: Branches
    format: str = "buffer"  # what it was read from
    notes: tuple[str, ...] = ()  # what the reader had to assume, for the user to see
    uncovered: tuple[str, ...] = ()  # layers that its config targets, and that have no tensors
    unnamed: bool = False  # it was read without the model, from a source that names neither of two denoisers

    def __repr__(self) -> str:
        return f"Adapter({len(self.layers)} layers, {self.nbytes} bytes, {self.format})"


def denoisers_of(layers: Iterable[LayerSpec]) -> list[str]:
    found = {component(layer.name) for layer in layers}
    return [name for name in TWO_DENOISERS if component(f"{name}.") in found]


def unnamed_error(origin: str) -> AdapterError:
    message = (
        f"the pipeline has two denoisers, and this {origin} doesn't say which one it is for: pass it in a dict, "
        f"{BY_DENOISER}, with either key or both"
    )
    if origin in ("file", "upload"):
        message += (
            f"; or write a file that says it: rlserve export FILE OUT --model MODEL --denoiser {SECOND_DENOISER} "
            "(low noise), or --denoiser transformer (high noise)"
        )
    if origin != "model":
        message += ". Keys that begin with `transformer.` don't say it, since diffusers saves both under those"
    return AdapterError(message, "denoiser")
