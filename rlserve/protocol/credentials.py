"""What a caller's HTTP headers say about it, and which hosts are its own."""

import ipaddress
import os

from rlserve.config import KEY_VARIABLES
from rlserve.errors import ConfigError

RETRY_HEADER = "X-Rlserve-Retry-Key"  # the same on each attempt at one request, which so keeps its version


def credentials(api_key: str | None) -> dict[str, str]:
    """A caller's headers, from its own key or the environment's."""
    key = api_key or os.environ.get(KEY_VARIABLES["api_key"])
    if key and not (key.isascii() and key.isprintable()):  # httpx would quote it in its error
        raise ConfigError("the API key must be printable ASCII", "api_key")
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
