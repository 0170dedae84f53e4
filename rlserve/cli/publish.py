"""Publish an adapter from a file or folder to a running service."""

import argparse

from rlserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name")
    parser.add_argument("path", help="a PEFT folder or a .safetensors file")
    parser.add_argument("--step", type=int, help="the trainer's step, as a label")
    parser.add_argument("--keep", type=int, metavar="K", help="how many versions the name holds from now on")
    parser.add_argument("--if-version", type=int, metavar="V", help="only if this is the newest version; 0 for none")
    parser.add_argument("--partial", action="store_true", help="accept tensors that don't cover target_modules")
    options.add_service(parser)


def run(args: argparse.Namespace) -> None:
    with options.connect(args) as client:
        policy = client.publish(
            args.name, args.path, step=args.step, keep=args.keep, if_version=args.if_version, partial=args.partial
        )
    print(f"{policy.name} is at version {policy.version} (digest {policy.digest})")
