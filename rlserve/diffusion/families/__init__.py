"""The registry of model families. A family's module, and diffusers with it, is imported when it is first used."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from rlserve.diffusion.families.base import Conditioning, Family
from rlserve.errors import ConfigError

__all__ = ["Conditioning", "Family", "family_class", "registry"]

GROUP = "rlserve.families"
BUILT_IN = {
    "DDIMPipeline": "unconditional:Unconditional",
    "DDPMPipeline": "unconditional:Unconditional",
    "Flux2KleinPipeline": "flux2:Flux2Klein",
    "Flux2Pipeline": "flux2:Flux2",
    "FluxKontextPipeline": "flux:FluxKontext",
    "FluxPipeline": "flux:Flux",
    "QwenImage21Pipeline": "qwen_image_21:QwenImage21",
    "QwenImageEditPipeline": "qwen_edit:QwenEdit",
    "QwenImageEditPlusPipeline": "qwen_edit:QwenEditPlus",
    "QwenImagePipeline": "qwen_image:QwenImage",
    "StableDiffusion3Pipeline": "sd3:SD3",
    "StableDiffusionPipeline": "sd:SD",
    "StableDiffusionXLPipeline": "sd:SDXL",
    "WanImageToVideoPipeline": "wan:Wan",
    "WanPipeline": "wan:Wan",
    "ZImagePipeline": "z_image:ZImage",
}


@cache
def registry() -> dict[str, EntryPoint]:
    """The families, by the pipeline's class name. Another package's entry replaces a built-in one."""
    built_in = {key: EntryPoint(key, f"{__name__}.{target}", GROUP) for key, target in BUILT_IN.items()}
    return built_in | {entry.name: entry for entry in entry_points(group=GROUP)}


def family_class(key: str) -> type[Family]:
    entry = registry().get(key)
    if entry is None:
        raise ConfigError(
            f"{key} has no family. There are families for {', '.join(sorted(registry()))}; "
            f"a package adds one under the entry-point group {GROUP!r}."
        )
    try:
        family = entry.load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"The family for {key}, {entry.value}, can't be imported: {error}") from error
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise ConfigError(f"The family for {key}, {entry.value}, must be a subclass of Family.")
    return family
