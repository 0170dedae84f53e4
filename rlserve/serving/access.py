"""Who may call: holders of an API key, of which the deployments only ever see hashes, and no foreign web page."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rlserve.config import KEY_VARIABLES, ServeConfig
from rlserve.errors import AuthenticationError, ConfigError, ForbiddenError
from rlserve.protocol.credentials import is_loopback

# No public DNS server answers for these names, so no foreign page can be served under them.
_OWN_NAMES = ("localhost", "*.localhost", "*.internal")
_NETWORK_NAMES = ("*.local", "*.svc")  # as a name without a dot, they are only as trustworthy as the local network
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")


def secret(config: ServeConfig, name: str) -> str | None:
    given = getattr(config, name)
    return given.get_secret_value() if given else os.environ.get(KEY_VARIABLES[name]) or None


@dataclass(frozen=True, repr=False)
class Keys:
    full: bytes | None
    generate: bytes | None

    @classmethod
    def of(cls, config: ServeConfig) -> Keys:
        keys = {name: secret(config, name) for name in KEY_VARIABLES}
        for name, key in keys.items():
            if key and not (key.isascii() and key.isprintable() and key == key.strip()):
                raise ConfigError(f"{name} must be printable ASCII, with no space at either end", name)
        if keys["generate_key"] and keys["api_key"] in (None, keys["generate_key"]):
            raise ConfigError("generate_key needs an api_key, and a different one, to guard the rest", "generate_key")
        return cls(*(hashlib.sha256(key.encode()).digest() if key else None for key in keys.values()))

    def may_manage(self, authorization: bytes) -> bool:
        """True for the full key, False for the one that may only generate. Anything else is refused."""
        if self.full is None:
            return True
        scheme, _, token = authorization.partition(b" ")
        given = hashlib.sha256(token.strip()).digest()
        full = hmac.compare_digest(given, self.full)
        generate = hmac.compare_digest(given, self.generate or b"")
        if scheme.lower() != b"bearer" or not (full or generate):
            raise AuthenticationError("the API key is missing or wrong: send `Authorization: Bearer KEY`")
        return full


def check_exposure(host: str, config: ServeConfig, keys: Keys) -> None:
    if not (is_loopback(host) or keys.full or config.allow_unauthenticated):
        raise ConfigError(
            f"listening on {host} would let anyone who reaches it replace adapters: "
            "set RLSERVE_API_KEY, or allow_unauthenticated if that is meant",
            "host",
        )


def check_site(headers: Mapping[str, str], config: ServeConfig) -> None:
    """Refuses what a foreign web page can make a browser send to a service that has no key.

    Such a page can post a form, which then has its `Origin`. It can also point its own DNS name at this machine and
    read the replies, and that name is then in `Host`. Any port will do there, since ports get forwarded.
    """
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if not _is_own(_host_name(host), config):
        raise ForbiddenError(f"this service doesn't answer to the name {host!r:.150}: add it to allowed_hosts")
    # Only a browser can set Sec-Fetch-Site, and it stays true behind a proxy that replaces Host.
    if origin is None or headers.get("sec-fetch-site") == "same-origin":
        return
    site = origin.lower().partition("://")[2]
    if site != host and not _matches(_host_name(site), config.allowed_hosts):
        raise ForbiddenError(
            f"a page from {origin!r:.150} may not call this service. If it is a proxy, add its name to allowed_hosts"
        )


def _host_name(authority: str) -> str:
    """Without the port; empty if it is malformed."""
    found = _AUTHORITY.fullmatch(authority)
    return found[1] or found[2] if found else ""


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return bool(name) and any(fnmatchcase(name, pattern.lower()) for pattern in patterns)


def _is_own(name: str, config: ServeConfig) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    if config.allow_unauthenticated and ((name and "." not in name) or _matches(name, _NETWORK_NAMES)):
        return True
    return _matches(name, (*_OWN_NAMES, socket.gethostname(), config.host, *config.allowed_hosts))
