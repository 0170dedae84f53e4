"""The flags of every command that talks to a running service."""

from __future__ import annotations

import argparse
import os
import re

import rlserve
from rlserve.errors import ConfigError

_LOCAL = "http://127.0.0.1:8000"


def add_service(parser: argparse.ArgumentParser, timeout: bool = False) -> None:
    parser.add_argument("--url", help=f"the service (default: $RLSERVE_URL or {_LOCAL})")
    parser.add_argument("--api-key", metavar="KEY", help="the service's key (default: $RLSERVE_API_KEY)")
    if timeout:
        parser.add_argument("--timeout", type=float, metavar="SECONDS", help="by default the service's request_timeout")


def names_a_version(text: str) -> bool:
    from rlserve.protocol.messages import NAME

    return re.fullmatch(rf"{NAME}@[0-9]+", text) is not None


def service_url(args: argparse.Namespace) -> str:
    url = (os.environ.get("RLSERVE_URL") or _LOCAL) if args.url is None else args.url
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"--url must start with http:// or https://, not {url!r}")
    return url


def connect(args: argparse.Namespace) -> rlserve.Client:
    return rlserve.connect(service_url(args), api_key=args.api_key, timeout=getattr(args, "timeout", None))
