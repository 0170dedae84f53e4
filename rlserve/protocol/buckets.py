"""How buckets are described over HTTP. A body with a bucket is `bucket_head`, followed by its bytes."""

import json
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from rlserve.errors import AdapterError, explain
from rlserve.weights.value import DTYPES, BucketSpec, lay_out

DIGEST = "^[0-9a-f]{32}$"
LENGTH_BYTES = 8  # at the start of a head: the length of the rest
_Shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=8)]
_Tensors = Annotated[list[tuple[str, str, _Shape]], Field(min_length=1, fail_fast=True)]  # name, dtype, shape
_Buckets = Annotated[list[tuple[Annotated[str, Field(pattern=DIGEST)], _Tensors]], Field(min_length=1, fail_fast=True)]
_BUCKETS: TypeAdapter[_Buckets] = TypeAdapter(_Buckets)


def describe_buckets(specs: Iterable[BucketSpec]) -> bytes:
    """Without offsets, which the reader works out itself."""
    described = [(spec.digest, [(name, each.dtype, each.shape) for name, each in spec.layout]) for spec in specs]
    return json.dumps(described, separators=(",", ":")).encode()


def read_buckets(text: bytes) -> list[BucketSpec]:
    try:
        described = _BUCKETS.validate_json(text)
    except ValidationError as error:
        raise AdapterError(f"the description of the buckets can't be read: {explain(error.errors())[0]}") from None
    if unknown := {dtype for _, tensors in described for _, dtype, _ in tensors} - DTYPES.keys():
        raise AdapterError(f"weights are one of {', '.join(DTYPES)}, not {min(unknown)!r:.50}")
    return [BucketSpec(digest, lay_out(sorted(tensors))) for digest, tensors in described]


def bucket_head(spec: BucketSpec) -> bytes:
    text = describe_buckets([spec])
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
