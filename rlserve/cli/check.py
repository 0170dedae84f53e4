"""Say whether an adapter fits a model, without Ray or the model's weights."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="a PEFT folder or a .safetensors file")
    parser.add_argument("--model", required=True, help="a Hugging Face id or a diffusers folder")


def run(args: argparse.Namespace) -> int:
    from rlserve.diffusion.models import inspect_model
    from rlserve.lora.report import report

    _, table = inspect_model(args.model)
    found = report(args.adapter, table)
    print("\n".join(found.lines()))
    return 0 if found.ok else 1
