"""Write an adapter as one file that diffusers or ComfyUI loads, or a service's full weights as a diffusers folder."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from rlserve.cli import options
from rlserve.errors import AdapterError, ConfigError

if TYPE_CHECKING:
    from rlserve.client.client import Client, Policy
    from rlserve.lora.table import LayerTable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a PEFT folder, a .safetensors file, or NAME[@VERSION] in a running service"
    )
    parser.add_argument(
        "out", metavar="OUT", type=Path, help="the .safetensors file to write; for full weights a folder"
    )
    parser.add_argument("--model", help="a Hugging Face id or a diffusers folder; a service knows its own")
    parser.add_argument("--revision", help="its branch, tag or commit")
    parser.add_argument("--format", choices=("diffusers", "comfyui"), default="diffusers", help="by default diffusers")
    parser.add_argument(
        "--denoiser",
        choices=("transformer", "transformer_2"),
        help="whose layers to write, of an adapter on both; or which one a file is for, if it doesn't say",
    )
    parser.add_argument("--partial", action="store_true", help="accept tensors that don't cover target_modules")
    options.add_service(parser, timeout=True)


def run(args: argparse.Namespace) -> None:
    from rlserve.protocol.messages import read_label

    out = args.out.expanduser()
    if not _is_in_service(args):
        _protect_source(args.source, out)
        _export(args, args.source, out)
        return
    name, version = read_label(args.source, "SOURCE")
    with options.connect(args) as client, (policy := client.policy(name, version=version)).hold():
        if policy.full:
            _export_full(args, client, policy, out)
            return
        with tempfile.TemporaryDirectory(prefix="rlserve-export-") as folder:
            client.download(name, folder, version=policy.version)
            _export(args, folder, out, None if args.model else client._table)


def _is_in_service(args: argparse.Namespace) -> bool:
    if args.url is not None:
        return True
    may_be_a_name = options.names_a_version(args.source) or (args.model is None and "/" not in args.source)
    if may_be_a_name and not os.path.exists(args.source):
        return True
    if args.model is None:
        raise ConfigError(f"to export the file or folder {args.source}, give --model; for a service's adapter, --url")
    return False


def _export_full(args: argparse.Namespace, client: Client, policy: Policy, out: Path) -> None:
    label = f"{policy.name}@{policy.version}"
    if args.format != "diffusers" or args.denoiser or out.suffix == ".safetensors":
        raise ConfigError(
            f"{label} is full weights, which are written as a diffusers folder: name a new folder as OUT, "
            "without --format comfyui or --denoiser"
        )
    client.download(policy.name, out, version=policy.version)
    print(f"wrote {out}: the full weights of {label} (digest {policy.digest})")
    for config in sorted(out.glob("*/config.json")):
        print(f'Load them with diffusers.AutoModel.from_pretrained({str(out)!r}, subfolder="{config.parent.name}").')


def _export(args: argparse.Namespace, source: str, out: Path, table: LayerTable | None = None) -> None:
    from rlserve.lora.adapter import denoisers_of
    from rlserve.lora.formats import export_adapter, read_adapter

    if table is None:
        from rlserve.diffusion.models import inspect_model

        _, table = inspect_model(args.model, args.revision)
    try:
        adapter = read_adapter(source, table=table, partial=args.partial)
    except AdapterError as error:
        if error.param != "denoiser" or args.denoiser is None:
            raise
        adapter = read_adapter({args.denoiser: source}, table=table, partial=args.partial)
    export_adapter(adapter, table, out, args.format, denoiser=args.denoiser)
    for note in adapter.notes:
        print(f"note: {note}", file=sys.stderr)
    held = denoisers_of(adapter.layers)
    part = f"{args.denoiser}'s part of " if len(held) > 1 else ""
    print(f"wrote {out} for {args.format}: {part}{len(adapter.layers)} layers (digest {adapter.digest})")
    if args.denoiser == "transformer_2" or held == ["transformer_2"]:
        how = "with load_into_transformer_2=True" if args.format == "diffusers" else "into the low-noise model"
        print(f"It is for transformer_2: load it {how}.")


def _protect_source(source: str, out: Path) -> None:
    """Refuse an output after which the source would read differently."""
    from rlserve.lora.formats import WEIGHTS_NAME, adapter_files

    weights, config = adapter_files(source)
    if out.exists() and out.samefile(weights):
        raise ConfigError(f"{out} is the adapter that is being read: export to another file")
    # A file of any other name is only found in its folder, and only paired with the config there, while it is alone.
    depends_on_folder = config is not None or Path(source).expanduser().is_dir()
    if depends_on_folder and weights.name != WEIGHTS_NAME and out.parent.resolve() == weights.parent.resolve():
        raise ConfigError(f"a second file beside {weights} could change how that is read: export to another folder")
