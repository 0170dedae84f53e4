"""Every error that rlserve raises on purpose. They pickle, and cross HTTP as the same class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping


class RLServeError(Exception):
    """The root. `param` names the argument at fault, where there is one."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"
    _by_code: ClassVar[dict[str, type[RLServeError]]] = {}

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __init_subclass__(cls) -> None:
        RLServeError._by_code.setdefault(cls.code, cls)

    def to_json(self) -> dict[str, Any]:
        """The error in OpenAI's shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @staticmethod
    def from_json(body: Mapping[str, Any]) -> RLServeError:
        error = body["error"]
        return RLServeError._by_code.get(error["code"], RLServeError)(error["message"], error["param"])


class InvalidRequestError(RLServeError, ValueError):
    """An argument that can't be honoured."""

    status, code = 400, "invalid_request"


class AdapterError(InvalidRequestError):
    """An adapter that can't be read, or can't be applied exactly as it was trained."""

    code = "invalid_adapter"


class ConfigError(InvalidRequestError):
    """Settings, a model or a cluster that the service or the trainer can't start with."""

    code = "invalid_config"


class AuthenticationError(RLServeError):
    """The API key is missing or wrong."""

    status, code = 401, "invalid_api_key"


class ForbiddenError(RLServeError):
    """A path outside `lora_dirs`, or a key that may only generate."""

    status, code = 403, "forbidden"


class NotFoundError(RLServeError):
    """No adapter, model or route has that name."""

    status, code = 404, "not_found"


class ConflictError(RLServeError):
    """`if_version` didn't match, or the version asked for isn't there yet."""

    status, code = 409, "version_conflict"


class CacheFullError(ConflictError):
    """Pinned adapters leave no room for another."""

    code = "cache_full"


class GoneError(RLServeError):
    """The version was replaced or removed, and nothing held it."""

    status, code = 410, "version_gone"


class TooLargeError(RLServeError):
    """Past one of the limits on size."""

    status, code = 413, "too_large"


class SampleError(RLServeError):
    """A sample turned NaN or infinite."""

    status, code = 422, "sample_failed"


class BusyError(RLServeError):
    """There is no room now; the same call may succeed shortly."""

    status, code = 429, "busy"
    retry_after: float = 1  # seconds; over HTTP, the Retry-After header


class UnavailableError(RLServeError):
    """The service, or a part of it, can't be reached."""

    status, code = 503, "unavailable"


class AsleepError(RLServeError):
    """Sampling was asked for between `sleep` and `wake`."""

    status, code = 503, "asleep"


class DeadlineError(RLServeError):
    """A wait ran out. The message says what it waited for."""

    status, code = 504, "deadline_exceeded"


class StorageError(RLServeError):
    """The state folder can't be written, or what it holds is damaged."""

    status, code = 507, "storage_failed"


def explain(problems: Iterable[Mapping[str, Any]]) -> tuple[str, str | None]:
    """pydantic's `errors()` as one message, and the first field at fault."""
    lines, fields = [], []
    for problem in problems:
        field = ".".join(str(part) for part in problem["loc"] if part != "body")
        reason = "unknown setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        reason = reason.removeprefix("Value error, ")
        lines.append(f"{field}: {reason}" if field else reason)
        fields.append(field.partition(".")[0])
    return "; ".join(lines[:5]), (fields[0] if fields else None) or None
