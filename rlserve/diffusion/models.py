"""From a Hugging Face id or a diffusers folder to a model: its configs alone, all of it, or just its denoiser."""

import importlib
import inspect
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
import xxhash
from torch import nn

from rlserve.diffusion.families import Family, family_class, registry
from rlserve.diffusion.families.generic import WholePipeline
from rlserve.diffusion.loading.identity import ModelIdentity, weights_digest
from rlserve.diffusion.loading.model_files import ModelFiles
from rlserve.diffusion.loading.packages import require
from rlserve.diffusion.settings import Profile
from rlserve.errors import ConfigError, RLServeError, summary
from rlserve.lora.table import LayerTable

_TEXT_WIDTHS = ("joint_attention_dim", "cross_attention_dim", "cap_feat_dim", "text_dim", "context_in_dim")
_CLIP_TOKENS = 77


def resolve_revision(model: str, revision: str | None) -> str | None:
    """The commit that a Hub model's `revision` means at this moment; None for a folder."""
    with loading_quietly(model):
        return ModelFiles(model, revision).revision


def inspect_model(model: str, revision: str | None = None) -> tuple[Profile, LayerTable]:
    """What the model can take and where adapters can bind. No weights are read or downloaded."""
    with loading_quietly(model):
        checkpoint = Checkpoint(model, revision)
        pipeline = checkpoint.meta_pipeline()
        family = checkpoint.family(pipeline)
        profile = family.profile()
        widths = (getattr(pipeline, checkpoint.denoiser).config.get(key) for key in _TEXT_WIDTHS)
        width = next((each for each in widths if isinstance(each, int)), 0)
        tokens = _CLIP_TOKENS + (profile.defaults.get("max_sequence_length") or 0)
        return replace(profile, prompt_bytes=4 * tokens * width), LayerTable.of(pipeline)


def check_packages(model: str, revision: str | None = None) -> None:
    """Refuses a model that this environment lacks a package to sample from. No weights are read or downloaded."""
    with loading_quietly(model):
        Checkpoint(model, revision).check_packages()


def identify_model(model: str, revision: str | None = None, variant: str | None = None) -> ModelIdentity:
    """Downloads all that `load_family` will read, and takes its digests."""
    with loading_quietly(model):
        checkpoint = Checkpoint(model, revision, variant)
        checkpoint.check_packages()
        weights = {name: checkpoint.weights(name)[1] for name in checkpoint.networks}
        others = [checkpoint.folder / "model_index.json", *checkpoint.config_files, *checkpoint.find_other_parts()]
        configs = xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in others))
        variant, _ = checkpoint.weights(checkpoint.denoiser)
        return ModelIdentity(model, checkpoint.files.revision, variant, weights_digest(weights), configs)


def load_family(
    model: str, dtype: torch.dtype, device: torch.device | str, revision: str | None = None, variant: str | None = None
) -> Family | WholePipeline:
    with loading_quietly(model):
        checkpoint = Checkpoint(model, revision, variant)
        checkpoint.check_packages()
        pipeline = checkpoint.pipeline(dtype, device)
        pipeline.set_progress_bar_config(disable=True)
        return checkpoint.family(pipeline)


def load_denoiser(
    model: str, dtype: torch.dtype, revision: str | None = None, variant: str | None = None, *, name: str | None = None
) -> nn.Module:
    """The transformer or UNet as a replica holds it: frozen and in eval mode, but on the CPU.

    `name` chooses among several, as the pipeline names them. The default is the first.
    """
    with loading_quietly(model):
        checkpoint = Checkpoint(model, revision, variant)
        if name not in (None, *checkpoint.denoisers):
            raise ConfigError(f"{model!r} has no denoiser {name!r}, only {' and '.join(checkpoint.denoisers)}.")
        return checkpoint.network(name or checkpoint.denoiser, dtype, "cpu")


def load_denoisers(
    model: str, dtype: torch.dtype, revision: str | None = None, variant: str | None = None
) -> dict[str, nn.Module]:
    """`load_denoiser` for each that the model has, by the pipeline's name for it."""
    with loading_quietly(model):
        checkpoint = Checkpoint(model, revision, variant)
        return {name: checkpoint.network(name, dtype, "cpu") for name in checkpoint.denoisers}


class Checkpoint:
    """A diffusers model's parts, as its model_index.json lists them. Use it inside `loading_quietly`."""

    def __init__(self, model: str, revision: str | None = None, variant: str | None = None) -> None:
        self.model = model
        self.files = ModelFiles(model, revision, variant)
        self.folder = self.files.folder
        self.index = json.loads((self.folder / "model_index.json").read_text())
        self.family, self.pipeline_class = _classes(self.index["_class_name"])
        self.parameters = dict(inspect.signature(self.pipeline_class).parameters)
        self.parts = {
            name: entry
            for name, entry in self.index.items()
            if name in self.parameters and _is_part(entry) and None not in entry
        }
        present = [name for name in ("transformer", "transformer_2") if name in self.parts]
        self.denoisers = present or ["unet"]
        self.denoiser = self.denoisers[0]
        if self.denoiser not in self.parts:
            raise ConfigError(f"The model {model!r} has neither a transformer nor a UNet.", "model")
        # Only the parts that the pipeline uses: a repository may hold others, such as a second VAE.
        patterns = [f"{name}/*config.json" for name in self.parts]
        self.config_files = self.files.find(["config.json", "scheduler_config.json", *patterns])
        # The first DDPM checkpoints have no subfolders, and `DiffusionPipeline.from_pretrained` fails on them.
        self.flat = set(self.parts) == {"unet", "scheduler"} and not (self.folder / "unet").is_dir()
        configured = [name for name in self.parts if (self.folder / self._subfolder(name) / "config.json").is_file()]
        self.networks = [name for name in configured if issubclass(self.part_class(name), nn.Module)]
        for name in self.denoisers:
            if name not in self.networks:
                raise ConfigError(f"The model {model!r} has no {name}/config.json.", "model")

    def check_packages(self) -> None:
        require(getattr(self.family, "needs", {}), self.pipeline_class.__name__)

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """What a network is loaded in, when the model's dtype is `dtype`."""
        return torch.float32 if name in getattr(self.family, "float32_parts", ()) else dtype

    def meta_pipeline(self) -> Any:
        """The pipeline with its networks on the meta device, and without tokenizers."""
        parts: dict[str, Any] = {
            name: None for name, parameter in self.parameters.items() if parameter.default is parameter.empty
        }
        parts |= {name: value for name, value in self.index.items() if name in self.parameters and not _is_part(value)}
        parts |= {name: self._scheduler(name) for name in self.parts if "scheduler" in name}
        if "processor" in self.parts:
            parts["processor"] = _NoProcessor()
        with torch.device("meta"):
            for name in self.networks:
                cls, folder = self.part_class(name), self.folder / self._subfolder(name)
                if issubclass(cls, diffusers.ModelMixin):
                    parts[name] = cls.from_config(cls.load_config(folder))
                elif name != "safety_checker":  # it isn't accepted without its image processor
                    parts[name] = cls(cls.config_class.from_pretrained(folder))
        return self.pipeline_class(**parts)

    def pipeline(self, dtype: torch.dtype, device: torch.device | str) -> Any:
        self.find_other_parts()
        networks = {name: self.network(name, dtype, device) for name in self.networks}
        if self.flat:
            return self.pipeline_class(scheduler=self._scheduler("scheduler"), **networks)
        absent = {name: None for name in self.parameters if self.index.get(name) == [None, None]}
        return self.pipeline_class.from_pretrained(self.folder, use_safetensors=True, **networks, **absent)

    def network(self, name: str, dtype: torch.dtype, device: torch.device | str) -> nn.Module:
        network, report = self.part_class(name).from_pretrained(
            self.folder / self._subfolder(name),
            variant=self.weights(name)[0],
            dtype=self.dtype_of(name, dtype),
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):  # the libraries only warn, and leave those weights random
            raise ConfigError(f"The {name} of {self.model!r} lacks {len(missing)} weights: {missing[:3]}.", "model")
        # Copy the weights out of their memory-mapped file. There they would change if it were overwritten, and are
        # unaligned, which makes CPU kernels round differently.
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = tensor.data.to(device, copy=True)
        return network.eval().requires_grad_(False)

    def weights(self, name: str) -> tuple[str | None, list[Path]]:
        variant, files = self.files.weights(self._subfolder(name))
        if name in self.denoisers and self.files.variant not in (None, variant):
            raise ConfigError(f"The {name} of {self.model!r} has no variant {self.files.variant!r}.", "variant")
        return variant, files

    def find_other_parts(self) -> list[Path]:
        """The files of tokenizers, schedulers and image processors."""
        return self.files.find([f"{name}/[!.]*" for name in self.parts if name not in self.networks])

    def _scheduler(self, name: str) -> Any:
        return self.part_class(name).from_pretrained(self.folder / self._subfolder(name))

    def _subfolder(self, name: str) -> str:
        return "" if self.flat else name

    def part_class(self, name: str) -> Any:
        library, class_name = self.parts[name]
        return getattr(getattr(diffusers.pipelines, library, None) or importlib.import_module(library), class_name)


class _NoProcessor:
    """Takes a processor's place in a meta pipeline.

    Qwen-Image 2.1's constructor tokenizes its system prompt, and the real processor can't load without torchvision.
    """

    @property
    def tokenizer(self) -> "_NoProcessor":
        return self

    def encode(self, text: str) -> list[int]:
        return [0]

    def apply_chat_template(self, messages: Any, **options: Any) -> list[list[int]]:
        return [[]]


def _is_part(entry: Any) -> bool:
    """Whether an entry of model_index.json is [library, class], and not an option of the pipeline."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(item, str | None) for item in entry)


def _classes(key: Any) -> tuple[Any, Any]:
    """The family, and the pipeline class."""
    key = str(key)  # a pipeline that brings its own code has a list here
    family = family_class(key) if key in registry() else None
    pipeline_class = (family and family.pipeline_class) or getattr(diffusers, key, None)
    if pipeline_class is None:
        raise ConfigError(f"diffusers {diffusers.__version__} has no pipeline {key}.", "model")
    if family is None and not WholePipeline.suits(pipeline_class):
        raise ConfigError(f"{key} is not supported: it has no family, and is not a text-to-image pipeline.", "model")
    return family or WholePipeline, pipeline_class


@contextmanager
def loading_quietly(model: str) -> Iterator[None]:
    """Keeps the libraries quiet, and turns whatever they raise on a damaged model into one message."""
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity(logging.CRITICAL)
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        try:
            yield
        except RLServeError:
            raise
        except Exception as error:
            raise ConfigError(f"The model {model!r} can't be loaded: {summary(error)}", "model") from error
