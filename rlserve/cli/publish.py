"""Publish an adapter or full weights from a file or folder, or roll back to a version that the service still has."""

import argparse
import os

from rlserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the name to publish under")
    parser.add_argument("path", help="a PEFT folder, a .safetensors file, or NAME@VERSION to publish that again")
    parser.add_argument("--step", type=int, help="the trainer's step, as a label")
    parser.add_argument("--keep", type=int, metavar="K", help="how many versions the name holds from now on")
    parser.add_argument("--if-version", type=int, metavar="V", help="only if this is the newest version; 0 for none")
    parser.add_argument("--partial", action="store_true", help="accept tensors that don't cover target_modules")
    full = parser.add_argument_group("full weights")
    full.add_argument(
        "--full", action="store_true", help="PATH has the denoiser's own tensors, as diffusers saves them"
    )
    full.add_argument(
        "--frozen",
        action="append",
        nargs="?",
        const="*",
        metavar="PATTERN",
        help="tensors that may be missing: a name, prefix or wildcard; repeat it for more. Alone, any tensor",
    )
    full.add_argument(
        "--durable",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether to write them to the state folder, so that they survive a restart",
    )
    options.add_service(parser, timeout=True)


def run(args: argparse.Namespace) -> None:
    from rlserve.protocol.messages import read_label

    given = {name: getattr(args, name) for name in ("step", "keep", "if_version", "partial", "full", "durable")}
    frozen = args.frozen == ["*"] or args.frozen
    with options.connect(args) as client:
        source = args.path
        if options.names_a_version(source) and not os.path.exists(source):
            name, version = read_label(source, "path")
            source = client.policy(name, version=version)
        policy = client.publish(args.name, source, frozen=frozen, deltas=False if args.full else None, **given)
    print(f"{policy.name} is at version {policy.version} (digest {policy.digest})")
