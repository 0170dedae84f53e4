"""Packages that only some models need."""

from collections.abc import Mapping
from importlib.util import find_spec

from rlserve.errors import ConfigError


def require(needs: Mapping[str, str], user: str) -> None:
    """Names, in one message, every package of `needs` that is missing. Its values are the extras that install them."""
    missing = {package: extra for package, extra in needs.items() if find_spec(package) is None}
    if missing:
        extras = ",".join(sorted(set(missing.values())))
        raise ConfigError(
            f"{user} needs {' and '.join(missing)}, which this environment lacks: pip install 'rlserve[{extras}]'",
            "model",
        )
