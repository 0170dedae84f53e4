"""From the keys of a source of full weights to canonical names."""

import re
from typing import Any, NamedTuple

from rlserve.errors import AdapterError
from rlserve.lora.formats import denoisers
from rlserve.lora.keys import SECOND_DENOISER, SECOND_PREFIX, canonical_name, component
from rlserve.lora.table import LayerTable

_OF_AN_ADAPTER = re.compile(r"(?:^|[._])(?:lora|lokr|hada)[._]|\.(?:base_layer|modules_to_save|original_module)\.")


class SourceKey(NamedTuple):
    key: str
    denoiser: str | None  # the one that its source is known to be for


Entry = tuple[SourceKey, Any]  # with a tensor, a shard of one, or one that is yet to be read


def as_pair(item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise AdapterError(f"a stream of weights gives (name, tensor) pairs, not a {type(item).__name__}")
    if not isinstance(item[0], str):
        raise AdapterError(f"the names of tensors are strings, not {item[0]!r:.100}")
    return item[0], item[1]


class Naming:
    """Names the tensors of one source."""

    def __init__(self, table: LayerTable) -> None:
        self._table = table
        self._has_unnamed = False
        self._has_second = False

    def name(self, source_key: SourceKey) -> str:
        key, denoiser = source_key
        name = canonical_name(key)
        if component(name) == SECOND_PREFIX:
            self._has_second = True
            if denoiser not in (None, SECOND_DENOISER):
                raise AdapterError(f"the weights given for {denoiser} hold {name:.300}")
        elif denoiser == SECOND_DENOISER:
            name = denoisers.in_second(name)
        elif denoiser is None and denoisers.NAMES[0] not in key.split("."):
            self._has_unnamed = True
        if name not in self._table.tensors.tensors and _OF_AN_ADAPTER.search(name):
            raise AdapterError(
                f"{key:.300} belongs to an adapter, or to a model that has one, and keys can't say whether it is "
                "merged. Pass the model itself once it is merged; or publish the adapter, without full=True",
                "full",
            )
        return name

    def check_named(self) -> None:
        """Call it after the last key: those beside a `transformer_2.` key need no prefix."""
        if self._has_unnamed and not self._has_second and self._table.has_second_denoiser:
            raise AdapterError(
                "the pipeline has two denoisers, and these weights don't say which one they are for: pass them in a "
                f"dict, {denoisers.BY_NAME}, with either key or both; or begin their keys with `transformer.` or "
                f"`{SECOND_PREFIX}`; or put their files in a folder of that name"
            )
