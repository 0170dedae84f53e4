"""rlserve as verl's rollout back end. verl imports this in every process, so nothing is loaded until it is used."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlserve.integrations.verl.replies import to_dataproto

__all__ = ["to_dataproto"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        from rlserve.integrations.verl import replies

        return getattr(replies, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
