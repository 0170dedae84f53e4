"""Who may call: API keys, of which the deployments only ever see hashes."""

from __future__ import annotations

import hashlib
import hmac
import os
from dataclasses import dataclass

from rlserve.config import KEY_VARIABLES, ServeConfig
from rlserve.errors import AuthenticationError, ConfigError
from rlserve.protocol.credentials import is_loopback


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
