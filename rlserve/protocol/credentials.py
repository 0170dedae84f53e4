"""What a caller's HTTP headers say about it, and which hosts are its own."""

import ipaddress
import os
import re
import uuid
from collections.abc import Mapping, Sequence

from rlserve.config import KEY_VARIABLES
from rlserve.errors import ConfigError, InvalidRequestError

RETRY_HEADER = "X-Rlserve-Retry-Key"  # equal on all attempts at one request, so that they use one version
CALLER_HEADER = "X-Rlserve-Caller"  # requests with one value share one fair part of the service
CALLER_NAME = r"[A-Za-z0-9._-]{1,128}"
# Only a client knows how long its replies took to travel. It reports that with its next requests, in microseconds.
TRAVEL_HEADER = "X-Rlserve-Travel"
MAX_TRAVELS = 64  # in one request
_PROCESS = uuid.uuid4().hex[:8]  # process ids repeat between hosts


def credentials(api_key: str | None) -> dict[str, str]:
    """A caller's headers, from its own key or the environment's."""
    key = api_key or os.environ.get(KEY_VARIABLES["api_key"])
    if key and not (key.isascii() and key.isprintable()):  # httpx would quote it in its error
        raise ConfigError("the API key must be printable ASCII", "api_key")
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}


def caller_name(given: str | None = None) -> str:
    """The caller that a client's requests count for: `given`, or $RLSERVE_CALLER, or else this process."""
    name = given or os.environ.get("RLSERVE_CALLER") or f"process-{_PROCESS}-{os.getpid()}"
    if not (isinstance(name, str) and re.fullmatch(CALLER_NAME, name)):
        raise ConfigError(
            f"{name!r:.150} can't name a caller: use up to 128 letters, digits, '.', '_' and '-'", "caller"
        )
    return name


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def travel_headers(travels: Sequence[float]) -> dict[str, str]:
    return {TRAVEL_HEADER: ",".join(str(round(1e6 * seconds)) for seconds in travels)} if travels else {}


def read_travels(headers: Mapping[str, str]) -> list[float]:
    if (text := headers.get(TRAVEL_HEADER)) is None:
        return []
    numbers = text.split(",")
    if len(numbers) > MAX_TRAVELS or not all(re.fullmatch("[0-9]{1,16}", each) for each in numbers):
        raise InvalidRequestError(
            f"{TRAVEL_HEADER} takes up to {MAX_TRAVELS} whole numbers of microseconds, with commas between them"
        )
    return [int(each) / 1e6 for each in numbers]
