"""Run the service in the foreground."""

import argparse
import os
import sys
import time
from typing import Any, get_origin

import rlserve
from rlserve.config import KEY_VARIABLES, ServeConfig, token_place

_MOVED = "_RLSERVE_KEYS_FROM_FLAGS"  # lists the keys that `_hide_keys` moved, which still win over the config file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=ServeConfig.model_fields["model"].description)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings. Flags win over it.")
    for name, field in ServeConfig.model_fields.items():
        origin = get_origin(field.annotation)
        if name == "model" or origin is dict:  # mappings belong in the file
            continue
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper(), "help": field.description}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction, "help": field.description}
        elif origin is tuple:
            options |= {"nargs": "+", "action": "extend"}
        elif field.default is not None:
            options["help"] += f" (default: {field.default})"
        parser.add_argument(f"--{name.replace('_', '-')}", **options)


def run(args: argparse.Namespace) -> None:
    _hide_keys(args)
    given = {name: value for name in ServeConfig.model_fields if (value := getattr(args, name, None)) is not None}
    given |= {name: os.environ[KEY_VARIABLES[name]] for name in os.environ.pop(_MOVED, "").split()}
    with rlserve.launch(config=args.config, **given) as client:
        print(f"rlserve is serving {client.model} at {client.url}", flush=True)
        if client.dashboard_url:
            print(f"Ray dashboard: {client.dashboard_url} (its token is in {token_place()})", flush=True)
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            print("stopping", flush=True)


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
