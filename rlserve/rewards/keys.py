"""The API keys of judges and scoring servers. Each is in an environment variable, and goes to one server only."""

import os
from collections.abc import Iterable

from rlserve.errors import ConfigError
from rlserve.rewards.urls import RewardUrl, parse_judge_url, parse_scorer_url, redact

JUDGE_KEY = "RLSERVE_JUDGE_KEY"
_loaded: dict[str, set[str]] = {}  # by the value of JUDGE_KEY, the specs that this process has loaded


def key_variables(spec: str) -> list[str]:
    """The variable that holds this reward's key, if it takes one."""
    if (address := _address(spec)) is None or address.url.username or address.url.password:
        return []
    if "key_env" in address.options:
        return [address.options["key_env"]]
    return [JUDGE_KEY] if spec.startswith("judge:") else []


def check_keys(specs: Iterable[str]) -> None:
    """Refuses to guess which of several judges owns RLSERVE_JUDGE_KEY."""
    if not os.environ.get(JUDGE_KEY, "").strip():
        return
    judges = {spec: each for spec in specs if spec.startswith("judge:") and (each := _address(spec))}
    takers = {spec: each for spec, each in judges.items() if key_variables(spec) == [JUDGE_KEY]}
    servers = {(each.url.scheme, each.url.netloc.lower()) for each in takers.values()}
    if len(servers) > 1 and not all("key_env" in each.options for each in takers.values()):
        raise ConfigError(
            f"{JUDGE_KEY} would go to several judges: {', '.join(sorted(map(redact, takers)))}. Unset it, put each "
            "judge's key in a variable of its own, and name that in the spec: judge:URL#key_env=NAME",
            "reward",
        )


def read_key(spec: str) -> str:
    """The key to send, or "" for none."""
    if not (variables := key_variables(spec)):
        return ""
    [variable] = variables
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # httpx would quote it in its own error
        raise ConfigError(f"{variable} must be one line of ASCII", "reward")
    if not key and (address := _address(spec)) and "key_env" in address.options:
        raise ConfigError(f"the reward {redact(spec)} needs {variable}, which isn't set where it runs", "reward")
    if key and variable == JUDGE_KEY:
        check_keys(specs := {spec, *_loaded.get(key, ())})
        _loaded[key] = specs
    return key


def _address(spec: str) -> RewardUrl | None:
    if spec.lower().startswith(("judge:http://", "judge:https://")):
        return parse_judge_url(spec.partition(":")[2])
    return parse_scorer_url(spec) if spec.lower().startswith(("http://", "https://")) else None
