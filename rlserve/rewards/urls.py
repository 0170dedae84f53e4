"""The URLs of judges and scoring servers in specs: their options, their API keys, and showing them without secrets.

Each key is in an environment variable, and goes to one server only.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from rlserve.errors import ConfigError

_TIMEOUT = 120
_VARIABLE = "[A-Z_][A-Z0-9_]*"
JUDGE_KEY = "RLSERVE_JUDGE_KEY"
_loaded: dict[str, set[str]] = {}  # by the value of JUDGE_KEY, the specs that this process has loaded


@dataclass(frozen=True)
class RewardUrl:
    url: SplitResult = field(repr=False)
    options: dict[str, str]
    """From `#name=value&name=value`, the part of a URL that is never sent."""
    timeout: float


def redact(spec: str) -> str:
    """The spec as it may be shown or logged: a URL loses its user, password and query."""
    # What comes before the user's name. A malformed spec may lack the slashes, or the whole scheme.
    start = re.match(r"(judge:)?https?://|(judge|https?):|(?=.*://|[^/@]*:[^/@]*@)", spec)
    if start is None:
        return spec
    # A key may be pasted where the name of its variable belongs.
    rest = re.sub(rf"([#&]\w*key\w*=)(?!{_VARIABLE}(&|$))[^&@]+", r"\1...", spec[start.end() :])
    if _has_stray_at(rest):
        return f"{start[0]}..."
    return start[0] + re.sub(r"\?[^#]*", "", rest.rpartition("@")[2], count=1)


def parse_judge_url(text: str) -> RewardUrl:
    address = _parse(text, f"judge:{text}", ("model", "question", "timeout", "key_env"))
    if "{prompt}" not in address.options.get("question", "{prompt}"):
        raise ConfigError("the judge reward's question must hold {prompt}, where the prompt goes", "reward")
    return address


def parse_scorer_url(text: str) -> RewardUrl:
    return _parse(text, text, ("reward", "metric", "timeout", "key_env"))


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


def _parse(text: str, spec: str, known: tuple[str, ...]) -> RewardUrl:
    def refusal(advice: str) -> ConfigError:
        return ConfigError(f"{redact(spec)!r} is no reward: {advice}", "reward")

    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:  # its message may quote the password
        valid = False
    if not valid or _has_stray_at(text.partition("://")[2]):
        raise refusal("write the URL as http://HOST:PORT/PATH, and percent-encode any other @, /, ? or # in it")
    pairs = [pair.partition("=") for pair in url.fragment.split("&") if pair]
    options = {name: unquote(value) for name, _, value in pairs}
    if len(options) < len(pairs) or not all(name in known and value for name, value in options.items()):
        raise refusal(f"after # come NAME=VALUE options joined by &, each once, from {', '.join(known)}")
    if "key_env" in options and not re.fullmatch(_VARIABLE, options["key_env"]):
        raise refusal("key_env is the name of an environment variable, in capitals, and not the key itself")
    if "key_env" in options and (url.username or url.password):
        raise refusal("give either a user and password or key_env")
    timeout = options.get("timeout", str(_TIMEOUT))
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", timeout) or not float(timeout):
        raise refusal("timeout must be a number of seconds above 0")
    return RewardUrl(url, options, float(timeout))


def _has_stray_at(after_scheme: str) -> bool:
    """An @ after /, ? or # may end a password that holds one of those, so the host can't be told from the secret."""
    return re.search(r"[/?#]", after_scheme.rpartition("@")[0]) is not None


def _address(spec: str) -> RewardUrl | None:
    if spec.lower().startswith(("judge:http://", "judge:https://")):
        return parse_judge_url(spec.partition(":")[2])
    return parse_scorer_url(spec) if spec.lower().startswith(("http://", "https://")) else None
