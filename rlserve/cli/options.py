"""The flags of every command that talks to a running service."""

from __future__ import annotations

import argparse
import os

import rlserve
from rlserve.errors import ConfigError


def add_service(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("RLSERVE_URL") or "http://127.0.0.1:8000"
    parser.add_argument("--url", default=default, help="the service (default: $RLSERVE_URL or http://127.0.0.1:8000)")
    parser.add_argument("--api-key", metavar="KEY", help="default: $RLSERVE_API_KEY")


def service_url(args: argparse.Namespace) -> str:
    if not args.url.startswith(("http://", "https://")):
        raise ConfigError(f"--url must start with http:// or https://, not {args.url!r}")
    return args.url


def connect(args: argparse.Namespace) -> rlserve.Client:
    return rlserve.connect(service_url(args), api_key=args.api_key)
