"""Back-pressure from slow readers. Serve's proxy buffers any reply, so a large one stays queued until it is read."""

from __future__ import annotations

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import MiB
from rlserve.serving.admission import Admission

_LARGE = MiB  # a smaller reply goes into the socket's own buffers


class CountUnread:
    def __init__(self, app: ASGIApp, admission: Admission, timeout: float) -> None:
        self._app, self._admission, self._timeout = app, admission, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        large = False

        async def counted(message: Message) -> None:
            nonlocal large
            if len(message.get("body", b"")) >= _LARGE and not message.get("more_body"):
                large = True
                unread.enter_context(self._admission.counting(bytes=len(message["body"])))
                await send(message | {"more_body": True})
                message = {"type": "http.response.body"}  # the proxy passes this on once the body has left it
            await send(message)

        async def ended() -> None:
            while (await receive())["type"] != "http.disconnect":  # which ASGI also sends after a complete reply
                pass

        with contextlib.ExitStack() as unread:
            await self._app(scope, receive, counted)
            if large:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(ended(), self._timeout)
