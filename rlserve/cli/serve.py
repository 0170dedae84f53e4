"""Run the service in the foreground."""

import argparse
import os
import re
import sys
import time
from typing import Any, get_origin

import rlserve
from rlserve.config import KEY_VARIABLES, REWARD_NAME, ServeConfig, token_place
from rlserve.errors import ConfigError

_MOVED = "_RLSERVE_KEYS_FROM_FLAGS"  # lists the keys that `_hide_keys` moved, which still win over the config file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=ServeConfig.model_fields["model"].description)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings. Flags win over it.")
    parser.add_argument(
        "--reward", action="append", metavar="NAME=SPEC", help="Serve a reward, beside those in the file. Repeatable."
    )
    for name, field in ServeConfig.model_fields.items():
        origin = get_origin(field.annotation)
        if name == "model" or origin is dict:  # mappings belong in the file
            continue
        options: dict[str, Any] = {"metavar": "VALUE", "help": field.description}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction, "help": field.description}
        elif origin is tuple:
            options |= {"nargs": "+", "action": "extend"}
        elif isinstance(field.default, str | int | float):
            options["help"] += f" (default: {field.default})"
        parser.add_argument(f"--{name.replace('_', '-')}", **options)


def run(args: argparse.Namespace) -> None:
    _hide_keys(args)
    given = {name: value for name in ServeConfig.model_fields if (value := getattr(args, name, None)) is not None}
    given |= {name: os.environ[KEY_VARIABLES[name]] for name in os.environ.pop(_MOVED, "").split()}
    if args.reward:
        from rlserve.client.connecting import read_settings

        in_file = read_settings(args.config, overridden=given) if args.config else {}
        given["rewards"] = _with_rewards(in_file.get("rewards"), args.reward)
    with rlserve.launch(config=args.config, **given) as client:
        print(f"rlserve is serving {client.model} at {client.url}", flush=True)
        print(f"Live page: {client.url}/", flush=True)
        if client.dashboard_url:
            print(f"Ray dashboard: {client.dashboard_url} (its token is in {token_place()})", flush=True)
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            print("stopping", flush=True)


def _with_rewards(in_file: Any, flags: list[str]) -> dict[str, Any]:
    """A flag for a name that the file has too replaces its spec, and keeps its other settings."""
    if not isinstance(in_file, dict | None):
        raise ConfigError("rewards must hold `NAME: SPEC` lines", "rewards")
    rewards = dict(in_file or {})
    seen = set()
    for flag in flags:
        name, _, spec = flag.partition("=")
        if not (spec and re.fullmatch(REWARD_NAME, name)):
            raise ConfigError("--reward takes NAME=SPEC, such as red=color:red", "rewards")
        if name in seen:
            raise ConfigError(f"--reward {name} is given twice", "rewards")
        seen.add(name)
        rewards[name] = rewards[name] | {"spec": spec} if isinstance(rewards.get(name), dict) else spec
    return rewards


def _hide_keys(args: argparse.Namespace) -> None:
    """Ray shows a job's command line in the dashboard, so start again with the keys in the environment instead."""
    flags = {f"--{name.replace('_', '-')}": name for name in KEY_VARIABLES if getattr(args, name)}
    words = iter(sys.argv[1:])
    kept = []
    for word in words:
        if word in flags:
            next(words)
        elif word.partition("=")[0] not in flags:
            kept.append(word)
    if kept != sys.argv[1:]:
        keys = {KEY_VARIABLES[name]: getattr(args, name) for name in flags.values()}
        moved = {_MOVED: " ".join(flags.values())}
        os.execve(sys.executable, [sys.executable, "-m", "rlserve", *kept], os.environ | keys | moved)
