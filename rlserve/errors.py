"""Every error that rlserve raises on purpose. They pickle, and cross HTTP as the same class."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, get_args

_UNKNOWN_OUTCOME = "The outcome is unknown: the change may have been made, or may still be. Repeating the call is safe"


class RLServeError(Exception):
    """The root. `param` names the argument at fault, where there is one.

    `outcome_unknown` is True if the call would have changed the service, and may have done so despite the error.
    """

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"
    _by_code: ClassVar[dict[str, type[RLServeError]]] = {}

    def __init__(self, message: str, param: str | None = None, *, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.outcome_unknown = outcome_unknown

    def __init_subclass__(cls) -> None:
        RLServeError._by_code.setdefault(cls.code, cls)

    def with_unknown_outcome(self) -> RLServeError:
        """The same error, for a change that may have been made."""
        if self.outcome_unknown:
            return self
        sentence = self.message if self.message.endswith("?") else f"{self.message}."
        return type(self)(f"{sentence} {_UNKNOWN_OUTCOME}", self.param, outcome_unknown=True)

    def to_json(self) -> dict[str, Any]:
        """The error in OpenAI's shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": {**error, "outcome_unknown": True} if self.outcome_unknown else error}

    @staticmethod
    def from_json(body: Mapping[str, Any]) -> RLServeError:
        error = body["error"]
        kind = RLServeError._by_code.get(error["code"], RLServeError)
        return kind(error["message"], error["param"], outcome_unknown=error.get("outcome_unknown", False))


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
    """There is no room now; the same call may succeed shortly. Over HTTP, its subclasses arrive as this class."""

    status, code = 429, "busy"
    retry_after: float = 1  # seconds; over HTTP, the Retry-After header


class QueueFullError(BusyError):
    """The service has accepted as much work as `max_queued_samples` or `max_queued_bytes` allows."""


class ObjectStoreFullError(BusyError):
    """Ray's object store has no room for an adapter or a batch."""


class ReplicaFailedError(BusyError):
    """The replica had failed before this request reached it, so another should take it."""


class CacheInUseError(BusyError):
    """Running requests use every adapter that the cache could evict."""


class DeviceFullError(BusyError):
    """A batch's adapters don't fit on the device together."""


class RewardError(RLServeError):
    """A reward failed while scoring. The message names the reward and the cause; the same call may succeed later."""

    status, code = 502, "reward_failed"


class RewardValueError(RewardError, ConfigError):
    """A reward gave NaN, infinity, or not one number for each image."""

    code = "invalid_reward_value"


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


# Names for one thing in diffusers, OpenAI's API, other trainers and here. They are spelt too differently to be guessed.
_SYNONYMS = (
    ("prompts", "prompt", "prompt_ids", "prompt_token_ids"),
    ("steps", "num_inference_steps", "num_steps"),
    ("n", "num_images_per_prompt", "num_outputs_per_prompt", "num_samples"),
    ("seed", "generator"),
    ("scale", "lora_scale", "joint_attention_kwargs", "cross_attention_kwargs", "attention_kwargs"),
    ("guidance_scale", "cfg", "cfg_scale"),
    ("flow_shift", "shift"),
    ("noise_level", "eta"),
    ("sampler", "sde_type"),
    ("size", "height", "width"),
    ("learning_rate", "lr"),
    ("rank", "r"),
    ("alpha", "lora_alpha"),
)
# Among the keys and indices that lead to a problem, pydantic lists which alternative of a union it was trying.
_UNION_LABEL = re.compile(r".*\[.*\]|(constrained-)?(str|int|float|bool)")


def unknown_name(name: str, known: Collection[str], what: str = "setting") -> str:
    """Says that `name` isn't one of `known`, and which of those was probably meant."""
    others = [each for each in known if each != name]
    meant = [each for group in _SYNONYMS if name in group for each in group if each in others]
    meant = meant or difflib.get_close_matches(name[:100], others, n=1, cutoff=0.7)
    return f"unknown {what} (did you mean {meant[0]}?)" if meant else f"unknown {what}"


def _models_in(annotation: Any) -> list[Any]:
    if hasattr(annotation, "model_fields"):
        return [annotation]
    return [model for each in get_args(annotation) for model in _models_in(each)]


def _follow(location: Iterable[str | int], model: Any) -> tuple[list[str], list[Any]]:
    """The path to a value as its writer would spell it, and the models that the value may be."""
    path, models = [], _models_in(model)
    for part in map(str, location):
        if fields := [each.model_fields[part] for each in models if part in each.model_fields]:
            models = [inner for field in fields for inner in _models_in(field.annotation)]
        elif _UNION_LABEL.fullmatch(part[:1000]) or any(part == each.__name__ for each in models):
            continue
        path.append(part[:100])
    return path, models


def explain(problems: Iterable[Mapping[str, Any]], model: Any = None) -> tuple[str, str | None]:
    """The first of pydantic's `errors()` for `model` as one short message, and the first field at fault."""
    lines, fields = [], []
    for problem in itertools.islice(problems, 5):
        if problem["type"] == "extra_forbidden":
            *parents, name = problem["loc"]
            path, models = _follow(parents, model)
            path.append(str(name)[:100])
            known = [key for each in models for key in (*each.model_fields, *getattr(each, "given_beside", ()))]
            reason = unknown_name(path[-1], known)
        else:
            path, _ = _follow(problem["loc"], model)
            reason = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
            reason = re.sub(r" or instance of \w+$", "", reason)
        lines.append(f"{'.'.join(path)}: {reason}" if path else reason)
        fields.append(path[0] if path else None)
    return "; ".join(dict.fromkeys(lines)), fields[0] if fields else None


def listing(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few of many, for a message."""
    found = list(items)
    more = f" and {len(found) - limit} more" if len(found) > limit else ""
    return separator.join(item[:300] for item in found[:limit]) + more


def summary(error: Exception) -> str:
    """A library's error on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
