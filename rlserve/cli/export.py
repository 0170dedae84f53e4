"""Write an adapter as one file that diffusers or ComfyUI loads, without Ray or the model's weights."""

import argparse
import sys
from pathlib import Path

from rlserve.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a PEFT folder or a .safetensors file")
    parser.add_argument("out", metavar="OUT", type=Path, help="the .safetensors file to write")
    parser.add_argument("--model", required=True, help="a Hugging Face id or a diffusers folder")
    parser.add_argument("--revision", help="its branch, tag or commit")
    parser.add_argument("--format", choices=("diffusers", "comfyui"), default="diffusers", help="default: %(default)s")
    parser.add_argument(
        "--denoiser", choices=("transformer", "transformer_2"), help="whose layers to write, of an adapter on both"
    )
    parser.add_argument("--partial", action="store_true", help="accept tensors that don't cover target_modules")


def run(args: argparse.Namespace) -> None:
    from rlserve.diffusion.models import inspect_model
    from rlserve.lora.formats import export_adapter, read_adapter
    from rlserve.lora.formats.denoisers import denoisers_of

    out = args.out.expanduser()
    _protect_source(args.source, out)
    _, table = inspect_model(args.model, args.revision)
    adapter = read_adapter(args.source, table=table, partial=args.partial)
    export_adapter(adapter, table, out, args.format, denoiser=args.denoiser)
    for note in adapter.notes:
        print(f"note: {note}", file=sys.stderr)
    held = denoisers_of(adapter.manifest)
    part = f"{args.denoiser}'s part of " if len(held) > 1 else ""
    print(f"wrote {out} for {args.format}: {part}{len(adapter.manifest)} layers (digest {adapter.digest})")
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
