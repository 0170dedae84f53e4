"""Train a LoRA adapter or full weights with GRPO, DiffusionNFT, another built-in algorithm, or your own."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a YAML file; configs/train has examples")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="overrides of the file, such as rollout.n=16"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the results (default: runs/ and the config's name)")


def run(args: argparse.Namespace) -> None:
    if sys.stdout.isatty():
        print("Importing PyTorch and diffusers")
    from rlserve.training.config import load_config

    config = load_config(args.config, args.overrides)
    from rlserve.training.launch import run_job

    run_job(config, args.out or Path("runs", args.config.stem))
