"""A finished run's adapter, as a PEFT folder and as files for diffusers."""

from pathlib import Path

from rlserve.files import write_file
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, peft_files
from rlserve.lora.formats.denoisers import denoisers_of
from rlserve.lora.keys import SECOND_DENOISER

EXPORT = "pytorch_lora_weights.safetensors"  # the name that `load_lora_weights` looks for in a folder


def exports(adapter: Adapter) -> dict[str, str | None]:
    """The files for diffusers, which loads each into one denoiser, and the `denoiser=` to export each with."""
    held = denoisers_of(adapter.manifest)
    if SECOND_DENOISER not in held:
        return {EXPORT: None}
    return {f"{name}/{EXPORT}" if name == SECOND_DENOISER else EXPORT: name for name in held}


def write_adapter(adapter: Adapter, folder: Path) -> None:
    """File by file, which spares what the user has added to the folder. A run's config file never changes."""
    weights, config = peft_files(adapter)
    folder.mkdir(exist_ok=True)
    write_file(folder / CONFIG_NAME, config, durable=True)  # first: weights without it would lack their alpha
    write_file(folder / WEIGHTS_NAME, weights, durable=True)
