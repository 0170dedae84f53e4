"""From a YAML file and `KEY=VALUE` overrides to a config that means the same in any working directory."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from rlserve.config import find_path, parse, read_yaml
from rlserve.errors import ConfigError
from rlserve.rewards import absolute_spec
from rlserve.rewards.registry import is_file_path, parse_spec
from rlserve.training.config.job import TrainConfig


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """An override counts as if the file held it, so its paths are relative to the file too."""
    values = read_yaml(path)
    for override in overrides:
        values = _with_value(values, *_parse_override(override))
    folder = Path(path).absolute().parent
    written: dict[str, str] = {}

    def anchor(resolve: Callable[[str, Path], str], value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(resolve, each) for each in value]
        if not isinstance(value, str) or not value:
            return value  # validation says what is wrong with it
        absolute = resolve(value, folder)
        written[absolute] = value
        return absolute

    def anchor_reward(entry: Any) -> Any:
        if isinstance(entry, dict) and "spec" in entry:
            return entry | {"spec": anchor(_spec, entry["spec"])}
        return anchor(_spec, entry)

    def anchor_rewards(rewards: Any) -> Any:
        if isinstance(rewards, dict):
            return {name: anchor_reward(entry) for name, entry in rewards.items()}
        return anchor_reward(rewards)

    values = _changed(values, ["model"], lambda value: anchor(_model, value))
    for keys in (["prompts"], ["evaluation", "prompts"], ["lora", "start_from"], ["lora", "under"]):
        values = _changed(values, keys, lambda value: anchor(_file, value))
    for setting in ("state_dir", "lora_path", "lora_dirs"):
        values = _changed(values, ["service", setting], lambda value: anchor(_service_path, value))
    for keys in (["reward"], ["service", "rewards"]):
        values = _changed(values, keys, anchor_rewards)
    config = parse(TrainConfig, values, str(path))
    config._written = written
    return config


def _parse_override(override: str) -> tuple[list[str], Any]:
    # Errors don't quote the value, which may be a key or a URL with a password.
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise ConfigError("write each override as KEY=VALUE, such as update.learning_rate=1e-4")
    try:
        return key.split("."), yaml.safe_load(text)
    except yaml.YAMLError:
        raise ConfigError(f"the value of the override {key} isn't YAML: put text in quotes", key) from None


def _with_value(values: dict[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    first, *rest = keys
    if not rest:
        return values | {first: value}
    section = values.get(first)
    if not isinstance(section, dict | None):
        raise ConfigError(f"can't override {'.'.join(keys)}: {first} is one value, so override all of it", first)
    return values | {first: _with_value(section or {}, rest, value)}


def _changed(values: Any, keys: list[str], change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied to the value at `keys`, if there is one."""
    if not keys:
        return change(values)
    if not isinstance(values, dict) or keys[0] not in values:
        return values
    return values | {keys[0]: _changed(values[keys[0]], keys[1:], change)}


def _file(path: str, folder: Path) -> str:
    return str(folder / Path(path).expanduser())


def _model(model: str, folder: Path) -> str:
    """Anything that is no folder is left as it is, since it may be a Hugging Face id."""
    return str(find_path(model, folder) or model)


def _service_path(path: str, folder: Path) -> str:
    return str(find_path(path, folder) or _file(path, folder))


def _spec(spec: str, folder: Path) -> str:
    kind, _, argument = spec.partition(":")
    model, colon, label = argument.partition(":")
    if kind == "classifier" and model:
        return f"{kind}:{_model(model, folder)}{colon}{label}"
    if parse_spec(spec, folder)[0] == "custom" and not is_file_path(kind):
        find_path(f"{kind.replace('.', '/')}.py", folder)  # Python would import the one in the working directory
    return absolute_spec(spec, folder)
