"""JSON calls to a reward's server: each has a deadline, none follows a redirect, and no error shows a credential."""

import asyncio
import base64
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

import httpx
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, ValidationError

from rlserve.errors import RewardError, explain
from rlserve.rewards.urls import RewardUrl
from rlserve.waiting import all_of

Reply = TypeVar("Reply", bound=BaseModel)

_AT_ONCE = 16
_NO_PROXY = {f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")}


class RewardServer:
    def __init__(self, address: RewardUrl, key: str = "") -> None:
        url = address.url
        # The user and password go in a header, since httpx logs the URL.
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
        self._timeout = address.timeout
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        secrets = [key, url.query, *(value for _, value in parse_qsl(url.query))]
        if url.username or url.password:
            user, password = unquote(url.username or ""), unquote(url.password or "")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._headers = {"Authorization": f"Basic {token}"}
            secrets += [token, password or user]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def call(self, method: str, path: str, bodies: list[Any], reply: type[Reply]) -> list[Reply]:
        """One request for each body, several at once. The replies come in order, and the first failure stops all."""
        url = self._url._replace(path=path).geturl()
        with start_blocking_portal() as portal:  # a thread with its own event loop: the caller's may be running one
            responses = portal.call(self._send_all, method, url, bodies)
        try:
            return [reply.model_validate_json(response.content, strict=True) for response in responses]
        except ValidationError as error:
            problem, _ = explain(error.errors())
            raise RewardError(f"the reply is not the JSON expected: {self.quote(problem)}") from None

    def quote(self, text: str) -> str:
        """A server's words, fit for a message. Some servers repeat the credentials that they refuse."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300]

    async def _send_all(self, method: str, url: str, bodies: list[Any]) -> list[httpx.Response]:
        turns = asyncio.Semaphore(_AT_ONCE)

        async def send(body: Any) -> httpx.Response:
            try:
                async with turns:
                    # httpx's own timeouts are for each read, so a reply that trickles in would never reach them.
                    response = await asyncio.wait_for(client.request(method, url, json=body), self._timeout)
            except asyncio.TimeoutError:
                raise RewardError(f"no whole reply within {self._timeout:g} s") from None
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise RewardError(f"{type(error).__name__}: {self.quote(str(error))}") from None
            if response.is_redirect:
                raise RewardError(f"status {response.status_code}: redirects aren't followed, so give the final URL")
            if not response.is_success:
                raise RewardError(f"status {response.status_code}: {self.quote(response.text)}")
            return response

        async with httpx.AsyncClient(
            headers=self._headers, timeout=None, follow_redirects=False, mounts=_NO_PROXY
        ) as client:
            return await all_of(send(body) for body in bodies)
