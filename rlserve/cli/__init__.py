"""The `rlserve` command. Each subcommand is a module that imports nothing heavy until it runs."""

import argparse
import contextlib
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from rlserve.errors import RLServeError

_COMMANDS = ("serve", "train", "publish", "status", "generate", "check", "export")
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # a terminal that closes sends the last


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rlserve", description="The rollout service for reinforcement learning on diffusion models."
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"rlserve.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.register("action", None, _Store)
        command.register("action", "store", _Store)
        command.register("action", argparse.BooleanOptionalAction, _Switch)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if hasattr(args, "overrides"):  # argparse leaves over the positional arguments that follow a flag
        args.overrides += [each for each in unknown if not each.startswith("-")]
        unknown = [each for each in unknown if each.startswith("-")]
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    overrides = [each.partition("=")[::2] for each in getattr(args, "overrides", ())]
    first: dict[str, Any] = {}
    for name, value in (*getattr(args, "given", ()), *overrides):
        if first.setdefault(name, value) != value:
            parser.error(f"{name} is given twice with different values, and takes only one")
    for library in ("TRANSFORMERS", "DIFFUSERS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")

    # Under nohup, SIGHUP is ignored, and stays so.
    caught = [each for each in _STOPPING if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    handlers = {each: signal.signal(each, _interrupt) for each in caught}
    try:
        return int(args.run(args) or 0)
    except RLServeError as error:
        print(f"rlserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print("rlserve: interrupted", file=sys.stderr)
        return 130
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


class _Store(argparse.Action):
    """Notes each use of a flag that takes one value, since argparse silently keeps only the last."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if flag:
            vars(args).setdefault("given", []).append((self.option_strings[0], value))
        setattr(args, self.dest, value)


class _Switch(_Store, argparse.BooleanOptionalAction):
    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        super().__call__(parser, args, flag == self.option_strings[0], flag)


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, so that the commands also run from a checkout that isn't installed."""

    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        print(f"rlserve {importlib.metadata.version('rlserve')}")
        parser.exit()


def _interrupt(number: int, frame: object) -> None:
    for each in _STOPPING:
        signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt
