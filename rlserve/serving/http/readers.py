"""Large replies: they leave in chunks, and count as queued until they are read, since Serve buffers any reply."""

import asyncio
import contextlib
import json
import time
import weakref
from collections import deque

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import MiB
from rlserve.diffusion import packing
from rlserve.diffusion.batch import Batch
from rlserve.serving.admission import Admission
from rlserve.weights.tensor_file import file_header
from rlserve.weights.value import dtype_name, lay_out, layout_bytes

_LARGE = MiB  # a smaller reply goes into the socket's own buffers
_GRACE = 30  # seconds that a reader gets, and one more for each MiB
_CHUNK = 4 * MiB
_AHEAD = 4  # chunks that may wait for Serve to take them
_PATIENCE = 0.25  # seconds; Serve keeps the last chunks that it took until the next one comes


class BatchFile(Response):
    """A batch as a safetensors file, read from its tensors chunk by chunk.

    The safetensors library would make two copies of the whole, and Serve three more.
    """

    media_type = "application/octet-stream"

    def __init__(self, batch: Batch) -> None:
        about, buffers = packing.pack(batch)
        layout = lay_out((name, dtype_name(dtype), shape) for name, (dtype, shape, _) in buffers.items())
        head = file_header(layout, {packing.METADATA_KEY: json.dumps(about)})
        self._parts = [memoryview(head), *(buffers[name][2].data for name, _ in layout)]
        super().__init__(headers={"Content-Length": str(len(head) + layout_bytes(layout))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        chunk = bytearray()
        untaken: deque[weakref.ref[set[None]]] = deque(maxlen=_AHEAD)
        while self._parts:  # a tensor is freed once it is sent
            part = self._parts.pop(0)
            for start in range(0, len(part), _CHUNK):
                chunk += part[start : start + _CHUNK]
                if len(chunk) >= _CHUNK:
                    untaken.append(await _send_chunk(send, bytes(chunk)))
                    chunk.clear()
                    deadline = time.monotonic() + _PATIENCE
                    await asyncio.sleep(0)
                    while len(untaken) == _AHEAD and untaken[0]() is not None and time.monotonic() < deadline:
                        await asyncio.sleep(0.002)
        await send({"type": "http.response.body", "body": bytes(chunk)})


async def _send_chunk(send: Send, chunk: bytes) -> weakref.ref[set[None]]:
    """Gives a reference that dies when the server lets go of the chunk.

    Serve's `send` never waits, and Serve copies all that has piled up in one go, so the sender must hold back.
    """
    marker: set[None] = set()  # a set takes a weak reference, and pickles as plain data
    await send({"type": "http.response.body", "body": chunk, "more_body": True, "rlserve.marker": marker})
    return weakref.ref(marker)


class CountUnread:
    def __init__(self, app: ASGIApp, admission: Admission, timeout: float) -> None:
        self._app = app
        self._admission = admission
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted(message: Message) -> None:
            nonlocal size
            if message["type"] == "http.response.start":
                if (length := int(Headers(raw=message["headers"]).get("content-length", 0))) >= _LARGE:
                    size = length
                    unread.enter_context(self._admission.counting(bytes=size))
            elif size and message.get("body") and not message.get("more_body"):
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}  # the proxy passes this on once the body has left it
            await send(message)

        with contextlib.ExitStack() as unread:
            await self._app(scope, receive, counted)
            if size:
                # Past the deadline the reply stops keeping others out. Serve's own copy stays as long as the
                # connection does: a replica has no way to close that.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(_read_or_closed(receive), min(_GRACE + size / MiB, self._timeout))


async def _read_or_closed(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":  # ASGI says this after a complete reply too
        pass
