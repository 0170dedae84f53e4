"""Back-pressure from slow readers. Serve's proxy buffers any reply, so a large one stays queued until it is read."""

from __future__ import annotations

import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlserve.config import MiB
from rlserve.serving.admission import Admission

_LARGE = MiB  # a smaller reply goes into the socket's own buffers


class CountUnread:
    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self._app, self._admission = app, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        large = False

        async def counted(message: Message) -> None:
            nonlocal large
            if len(message.get("body", b"")) >= _LARGE and not message.get("more_body"):
                large = True
                unread.enter_context(self._admission.counting(bytes=len(message["body"])))
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}  # the proxy passes this on once the body has left it
            await send(message)

        with contextlib.ExitStack() as unread:
            await self._app(scope, receive, counted)
            # ASGI says this after a complete reply too. No deadline: the memory stays as long as the connection.
            while large and (await receive())["type"] != "http.disconnect":
                pass
