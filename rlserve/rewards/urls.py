"""The URLs of judges and scoring servers in specs: their options, their API keys, and showing them without secrets.

Each key is in an environment variable, and goes to one server only.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from rlserve.errors import ConfigError

_VARIABLE = "[A-Z_][A-Z0-9_]*"
JUDGE_KEY = "RLSERVE_JUDGE_KEY"
_JUDGES = ("judge", "vqa", "ocr")  # the kinds that ask a chat model, and so take that key
# By the kind that comes before the URL, its options besides `timeout` and `key_env`.
_OPTIONS = {
    "": ("reward", "metric", "video", "fps"),
    "flow-factory": (),
    "judge": ("model", "question"),
    "vqa": ("model", "question", "mean"),
    "ocr": ("model", "question"),
}
_CHOICES = {"video": ("mp4", "frames"), "mean": ("geometric", "arithmetic")}
_KIND = "|".join(filter(None, _OPTIONS))
_loaded: dict[str, set[str]] = {}  # by the value of JUDGE_KEY, the specs that this process has loaded


@dataclass(frozen=True)
class RewardUrl:
    kind: str
    url: SplitResult = field(repr=False)
    options: dict[str, str]
    """From `#name=value&name=value`, the part of a URL that is never sent."""


def redact(spec: str) -> str:
    """The spec as it may be shown or logged: a URL loses its user, password and query."""
    # What comes before the user's name. A malformed spec may lack the slashes, or the whole scheme.
    start = re.match(rf"(({_KIND}):)?https?://|({_KIND}|https?):|(?=.*://|[^/@]*:[^/@]*@)", spec)
    if start is None:
        return spec
    # A key may be pasted where the name of its variable belongs.
    rest = re.sub(rf"([#&]\w*key\w*=)(?!{_VARIABLE}(&|$))[^&@]+", r"\1...", spec[start.end() :])
    if _has_stray_at(rest):
        return f"{start[0]}..."
    return start[0] + re.sub(r"\?[^#]*", "", rest.rpartition("@")[2], count=1)


def key_variables(spec: str) -> list[str]:
    """The variable that holds this reward's key, if it takes one."""
    if (address := parse_url(spec)) is None or address.url.username or address.url.password:
        return []
    if "key_env" in address.options:
        return [address.options["key_env"]]
    return [JUDGE_KEY] if address.kind in _JUDGES else []


def check_keys(specs: Iterable[str]) -> None:
    """Refuses to guess which of several judges owns RLSERVE_JUDGE_KEY."""
    if not os.environ.get(JUDGE_KEY, "").strip():
        return
    takers = {spec: each for spec in specs if key_variables(spec) == [JUDGE_KEY] and (each := parse_url(spec))}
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
    if not key and (address := parse_url(spec)) and "key_env" in address.options:
        raise ConfigError(f"the reward {redact(spec)} needs {variable}, which isn't set where it runs", "reward")
    if key and variable == JUDGE_KEY:
        check_keys(specs := {spec, *_loaded.get(key, ())})
        _loaded[key] = specs
    return key


def parse_url(spec: str) -> RewardUrl | None:
    """The server in a spec, or None if the spec names none."""

    def refusal(advice: str) -> ConfigError:
        return ConfigError(f"{redact(spec)!r} is no reward: {advice}", "reward")

    if not (found := re.fullmatch(rf"(?:({_KIND}):)?((?i:https?)://.*)", spec, re.DOTALL)):
        return None
    kind, text = found.groups("")
    known = (*_OPTIONS[kind], "timeout", "key_env")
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
    if kind != "ocr" and "{prompt}" not in options.get("question", "{prompt}"):
        raise refusal("its question must hold {prompt}, where the prompt goes")
    for name, value in options.items():
        if name in ("timeout", "fps") and not (re.fullmatch(r"\d{1,6}(\.\d+)?", value) and float(value)):
            raise refusal(f"{name} must be a number above 0")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise refusal(f"{name} must be {' or '.join(_CHOICES[name])}")
    return RewardUrl(kind, url, options)


def _has_stray_at(after_scheme: str) -> bool:
    """An @ after /, ? or # may end a password that holds one of those, so the host can't be told from the secret."""
    return re.search(r"[/?#]", after_scheme.rpartition("@")[0]) is not None
