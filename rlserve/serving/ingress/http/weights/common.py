"""What the routes for weights have in common."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Header, Path

from rlserve.diffusion.request import MAX_TEXT
from rlserve.errors import RLServeError
from rlserve.lora.whole.table import TensorTable
from rlserve.protocol.versions import SENDER_HEADER
from rlserve.serving.ingress.gateway import Gateway

Name = Annotated[str, Path(description="The adapter's name.", max_length=MAX_TEXT, examples=["policy"])]
Key = Annotated[str, Path(pattern="^[0-9a-f]{32}$", description="Random, and the holder's own.", examples=["0f" * 16])]
SenderHeader = Annotated[str | None, Header(alias=SENDER_HEADER, max_length=512, include_in_schema=False)]


@contextlib.asynccontextmanager
async def reporting_refusal(gateway: Gateway, name: str) -> AsyncIterator[None]:
    """The publisher counts and logs refused publishes, also those whose files never reached it."""
    try:
        yield
    except RLServeError as error:
        reason = error.message
        await gateway.ask(lambda publisher: publisher.refused(name, reason))
        raise


def value_counts(table: TensorTable) -> list[int]:
    return [math.prod(each.shape) for each in table.tensors.values()]
