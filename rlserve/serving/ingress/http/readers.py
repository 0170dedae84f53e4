"""Back-pressure from slow readers. Serve's proxy buffers any reply, so a large one counts as queued for a while."""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import MiB
from rlserve.serving.ingress.admission import Admission

_LARGE = MiB  # a smaller reply goes into the socket's own buffers
_GRACE = 30  # seconds that a reader gets, and one more for each MiB


class CountUnread:
    def __init__(self, app: ASGIApp, admission: Admission, timeout: float) -> None:
        self._app = app
        self._admission = admission
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted(message: Message) -> None:
            nonlocal size
            if len(message.get("body", b"")) >= _LARGE and not message.get("more_body"):
                size = len(message["body"])
                unread.enter_context(self._admission.counting(bytes=size))
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}  # the proxy passes this on once the body has left it
            await send(message)

        with contextlib.ExitStack() as unread:
            await self._app(scope, receive, counted)
            if size:
                # Past the deadline the reply stops keeping others out. The proxy's own copy stays as long as the
                # connection does: a replica has no way to close that.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(_read_or_closed(receive), min(_GRACE + size / MiB, self._timeout))


async def _read_or_closed(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":  # ASGI says this after a complete reply too
        pass
