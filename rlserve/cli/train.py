"""Train a LoRA adapter with the built-in GRPO loop."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a YAML file; configs/train has examples")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the results go (default: runs/CONFIG)")


def run(args: argparse.Namespace) -> None:
    from rlserve.training.config import load_config

    config = load_config(args.config)
    from rlserve.training.grpo import train

    train(config, args.out or Path("runs", args.config.stem))
