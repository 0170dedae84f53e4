"""JSON calls to a reward's server, with deadlines and retries. None follows a redirect, and no error shows a key."""

import asyncio
import base64
import contextlib
import logging
import random
import time
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

import httpx
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, ValidationError

from rlserve.errors import RewardError, explain
from rlserve.rewards.urls import key_variables, parse_url, read_key
from rlserve.waiting import all_of

Reply = TypeVar("Reply", bound=BaseModel)

_AT_ONCE = 16
_TIMEOUT = 120
# The retries follow the `openai` client, which hosted judges are built for.
_PAUSES = (0.5, 1.0)  # seconds before each retry, unless the server says how long
_LONGEST_PAUSE = 120
_NO_PROXY = {f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")}
_calling = ContextVar("calling a reward's server", default=False)


def _hide_query(record: logging.LogRecord) -> bool:
    """httpx logs each request's URL, and a reward's may have a key in its query."""
    if _calling.get() and isinstance(record.args, tuple):
        record.args = tuple(each.copy_with(query=None) if isinstance(each, httpx.URL) else each for each in record.args)
    return True


class RewardServer:
    def __init__(self, spec: str) -> None:
        address = parse_url(spec)
        assert address is not None
        self.options, self.path = address.options, address.url.path
        key = read_key(spec)
        self._unset = [] if key else key_variables(spec)
        url = address.url
        # The user and password go in a header, since httpx logs the URL.
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
        self._timeout = float(self.options.get("timeout", _TIMEOUT))
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        secrets = [key, url.query, *(value for _, value in parse_qsl(url.query))]
        if url.username or url.password:
            user, password = unquote(url.username or ""), unquote(url.password or "")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._headers = {"Authorization": f"Basic {token}"}
            secrets += [token, password or user]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def send(self, method: str, path: str, bodies: list[Any]) -> list[httpx.Response]:
        """One request for each body, several at once. The replies come in order, and the first failure stops all.

        Status 400 isn't such a failure, since it may concern one body alone.
        """
        url = self._url._replace(path=path).geturl()
        with start_blocking_portal() as portal:  # a thread with its own event loop: the caller's may be running one
            return portal.call(self._send_all, method, url, bodies)

    def read(self, response: httpx.Response, reply: type[Reply]) -> Reply:
        if not response.is_success:
            raise self._failure(response)
        try:
            return reply.model_validate_json(response.content, strict=True)
        except ValidationError as error:
            problem, _ = explain(error.errors())
            raise RewardError(f"the reply is not the JSON expected: {self.quote(problem)}") from None

    def quote(self, text: str) -> str:
        """Shortens a server's text for a message, and hides credentials, which some servers repeat when refusing."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300]

    def _failure(self, response: httpx.Response) -> RewardError:
        if response.is_redirect:
            return RewardError(f"status {response.status_code}: redirects aren't followed, so give the final URL")
        message = f"status {response.status_code}: {self.quote(response.text)}"
        if response.status_code in (401, 403) and self._unset:
            message += f". No key was sent, since {self._unset[0]} isn't set where the reward runs"
        return RewardError(message)

    async def _send_all(self, method: str, url: str, bodies: list[Any]) -> list[httpx.Response]:
        logging.getLogger("httpx").addFilter(_hide_query)
        _calling.set(True)
        turns = asyncio.Semaphore(_AT_ONCE)

        async def send(body: Any) -> httpx.Response:
            async with turns:  # held through the pauses too, so that a busy server gets fewer requests
                for usual in (*_PAUSES, None):
                    pause = usual and usual * random.uniform(0.75, 1)
                    try:
                        # httpx's own timeouts are for each read, so a reply that trickles in would never reach them.
                        response = await asyncio.wait_for(client.request(method, url, json=body), self._timeout)
                    except asyncio.TimeoutError:
                        failure = RewardError(f"no whole reply within {self._timeout:g} s")
                    except (httpx.HTTPError, httpx.InvalidURL) as error:
                        failure = RewardError(f"{type(error).__name__}: {self.quote(str(error))}")
                    else:
                        if response.is_success or response.status_code == 400:
                            return response
                        failure = self._failure(response)
                        pause = None if pause is None else retry_pause(response, pause)
                    if pause is None:
                        break
                    await asyncio.sleep(pause)
            raise failure

        async with httpx.AsyncClient(
            headers=self._headers, timeout=None, follow_redirects=False, mounts=_NO_PROXY
        ) as client:
            return await all_of(send(body) for body in bodies)


def retry_pause(response: httpx.Response, usual: float) -> float | None:
    """The seconds to wait before sending a failed request again, or None if that wouldn't help."""
    passing = response.status_code in (408, 409, 429) or response.is_server_error
    if not {"true": True, "false": False}.get(response.headers.get("x-should-retry"), passing):
        return None
    asked = _asked_pause(response.headers)
    if asked > _LONGEST_PAUSE:
        return None
    return asked if asked > 0 else usual


def _asked_pause(headers: httpx.Headers) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(ValueError):
            return float(headers.get(name, "")) * unit
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return 0
