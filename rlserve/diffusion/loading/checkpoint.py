"""A diffusers model's parts: their classes and configs, and the networks once loaded."""

import importlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import nn

from rlserve.diffusion.families import family_class, registry
from rlserve.diffusion.families.generic import GenericPipeline
from rlserve.diffusion.loading.model_files import ModelFiles
from rlserve.diffusion.loading.quantised import QUANTISERS, Quantisation, move, stored_tensors
from rlserve.errors import ConfigError

# Encoders are often saved with the head that followed them in training. No pipeline's result depends on it.
_OUTPUT_HEAD = re.compile(r"(lm_head|text_projection|visual_projection)\.(weight|bias)$|logit_scale$")


class Checkpoint:
    """The parts that a model_index.json lists. `models.open_model` gives one."""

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
        self.subfolders = {name: "" if self.flat else name for name in self.parts}
        configs = {name: self.folder / self.subfolders[name] / "config.json" for name in self.parts}
        configured = [name for name in self.parts if configs[name].is_file()]
        self.networks = [name for name in configured if issubclass(self._part_class(name), nn.Module)]
        for name in self.denoisers:
            if name not in self.networks:
                raise ConfigError(f"The model {model!r} has no {name}/config.json.", "model")
        self.quantisation = {name: found for name in self.networks if (found := Quantisation.read(configs[name]))}

    def check_packages(self) -> None:
        """Refuses to go on if the family or a quantised network needs a package that is missing."""
        user = f"The model {self.model!r} ({self.pipeline_class.__name__})"
        self._require(getattr(self.family, "needs", {}), self.networks, user)

    def _require(self, needs: Mapping[str, str], networks: list[str], user: str) -> None:
        """Names all missing packages in one error. `needs` maps packages to extras; the quantisers are added."""
        methods = {self.quantisation[name].method for name in networks if name in self.quantisation}
        needs = {**needs, **{method: method for method in QUANTISERS if method in methods}}
        if missing := [package for package in needs if find_spec(package) is None]:
            extras = ",".join(sorted({needs[package] for package in missing}))
            raise ConfigError(
                f"{user} needs {' and '.join(missing)}, which this environment lacks: pip install 'rlserve[{extras}]'",
                "model",
            )

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """What a network is loaded in, when the model's dtype is `dtype`."""
        return torch.float32 if name in getattr(self.family, "float32_parts", ()) else dtype

    def without_weights(self) -> Any:
        """The family with its tokenizers, which is enough for `profile` and `truncates`."""
        self.check_packages()
        self.find_other_parts()
        names = [name for name in self.parts if name.startswith(("tokenizer", "processor"))]
        return self.family(self.meta_pipeline(**{name: self._small_part(name) for name in names}))

    def meta_pipeline(self, **tokenizers: Any) -> Any:
        """The pipeline with its networks on the meta device, and with no tokenizers but those given."""
        parts: dict[str, Any] = {
            name: None for name, parameter in self.parameters.items() if parameter.default is parameter.empty
        }
        parts |= {name: value for name, value in self.index.items() if name in self.parameters and not _is_part(value)}
        parts |= {name: self._small_part(name) for name in self.parts if "scheduler" in name}
        if "processor" in self.parts:
            parts["processor"] = _NoProcessor()
        # A safety checker isn't accepted without its image processor.
        parts |= {name: self.meta_network(name) for name in self.networks if name != "safety_checker"}
        return self.pipeline_class(**parts | tokenizers)

    def meta_network(self, name: str) -> Any:
        cls, folder = self._part_class(name), self.folder / self.subfolders[name]
        with torch.device("meta"):
            if issubclass(cls, diffusers.ModelMixin):
                return cls.from_config(cls.load_config(folder))
            return cls(cls.config_class.from_pretrained(folder))

    def pipeline(self, dtype: torch.dtype, device: torch.device | str, loaded: Mapping[str, nn.Module] = {}) -> Any:
        """`loaded` has the networks that the caller has loaded in its own way."""
        self.find_other_parts()
        networks = {name: loaded.get(name) or self.network(name, dtype, device) for name in self.networks}
        if self.flat:
            return self.pipeline_class(scheduler=self._small_part("scheduler"), **networks)
        absent = {name: None for name in self.parameters if self.index.get(name) == [None, None]}
        return self.pipeline_class.from_pretrained(self.folder, use_safetensors=True, **networks, **absent)

    def network(self, name: str, dtype: torch.dtype, device: torch.device | str) -> nn.Module:
        self._require({}, [name], f"The {name} of {self.model!r}")
        variant, _ = self.weights(name)
        network, report = self._part_class(name).from_pretrained(
            self.folder / self.subfolders[name],
            variant=variant,
            dtype=self.dtype_of(name, dtype),
            use_safetensors=True,
            output_loading_info=True,
        )
        self._check_keys(name, network, report["missing_keys"], report["unexpected_keys"])
        # Copy the weights out of their memory-mapped file. There they would change if it were overwritten, and are
        # unaligned, which makes CPU kernels round differently.
        quantised = name in self.quantisation
        for weight in (*network.parameters(), *network.buffers()):
            for tensor in stored_tensors(weight):
                tensor.data = tensor.data.to(tensor.device if quantised else device, copy=True)
        if quantised:  # only its library knows all that has to move
            move(network, device)
        return network.eval().requires_grad_(False)

    def empty_network(self, name: str, dtype: torch.dtype) -> nn.Module:
        """A denoiser that isn't quantised, as `network` gives it, but with its parameters on the meta device."""
        cls = self._part_class(name)
        config = cls.load_config(self.folder / self.subfolders[name])
        usual = torch.get_default_dtype()
        torch.set_default_dtype(dtype)  # as in `from_pretrained`, for the buffers that no file stores
        try:
            with init_empty_weights(include_buffers=False):
                network = cls.from_config(config)
        finally:
            torch.set_default_dtype(usual)
        cast_as_loaded(network, dtype)
        return network.eval().requires_grad_(False)

    def stored(self, name: str, network: Any) -> dict[str, Callable[[], torch.Tensor]]:
        """For each key of a denoiser's state dict, a function that reads it. The files must fit the network."""
        places: dict[str, tuple[Any, str]] = {}  # each key's file, and its name there
        for path in self.weights(name)[1]:
            file = safe_open(path, "pt", backend="pread")  # mapped, all that was read would count as the process's
            places |= {key: (file, key) for key in file.keys()}  # noqa: SIM118 (it isn't iterable)
        network._fix_state_dict_keys_on_load(places)
        expected, obsolete = network.state_dict(), network._keys_to_ignore_on_load_unexpected or ()
        unused = [key for key in places.keys() - expected if not any(re.search(each, key) for each in obsolete)]
        self._check_keys(name, network, expected.keys() - places, unused)
        for key, tensor in expected.items():
            file, stored_key = places[key]
            if (shape := file.get_slice(stored_key).get_shape()) != list(tensor.shape):
                raise ConfigError(
                    f"The {name} of {self.model!r} stores {key} as {shape}, but its config.json needs "
                    f"{list(tensor.shape)}.",
                    "model",
                )
        return {key: partial(places[key][0].get_tensor, places[key][1]) for key in expected}

    def fill(self, name: str, network: nn.Module, device: torch.device, wanted: Callable[[str], bool]) -> None:
        """Reads the wanted keys into an `empty_network`, one at a time. The other parameters get a size of zero."""
        stored = self.stored(name, network)
        for key in stored:  # all are allocated first, so that the freed reads leave no holes between them
            path, _, attribute = key.rpartition(".")
            module = network.get_submodule(path)
            old = getattr(module, attribute)
            new = torch.empty(old.shape if wanted(key) else 0, dtype=old.dtype, device=device)
            setattr(module, attribute, nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new)
        for key, tensor in network.state_dict().items():
            if wanted(key):
                tensor.copy_(stored[key]())
        move(network, device)  # the buffers that no file stores

    def _check_keys(self, name: str, network: nn.Module, missing: Collection[str], unused: Collection[str]) -> None:
        """The libraries at most warn of these, and leave missing weights random."""
        if missing := sorted(missing):
            raise ConfigError(f"The {name} of {self.model!r} lacks {len(missing)} weights: {missing[:3]}.", "model")
        unused = {*unused, *_left_out_of_index(self.weights(name)[1])}
        if unused := {key for key in unused if name in self.denoisers or not _OUTPUT_HEAD.match(key)}:
            raise ConfigError(
                f"The {name} of {self.model!r} stores {len(unused)} tensors that {type(network).__name__} would not "
                f"use: {sorted(unused)[:3]}. If they are scales of quantised weights or an adapter, merge them into "
                "the weights; otherwise remove them, or correct its config.json.",
                "model",
            )

    def weights(self, name: str) -> tuple[str | None, list[Path]]:
        variant, files = self.files.weights(self.subfolders[name])
        if name in self.denoisers and self.files.variant not in (None, variant):
            raise ConfigError(f"The {name} of {self.model!r} has no variant {self.files.variant!r}.", "variant")
        return variant, files

    def find_other_parts(self) -> list[Path]:
        """The files of tokenizers, schedulers and image processors."""
        return self.files.find([f"{name}/[!.]*" for name in self.parts if name not in self.networks])

    def _small_part(self, name: str) -> Any:
        return self._part_class(name).from_pretrained(self.folder / self.subfolders[name])

    def _part_class(self, name: str) -> Any:
        library, class_name = self.parts[name]
        return getattr(getattr(diffusers.pipelines, library, None) or importlib.import_module(library), class_name)


class _NoProcessor:
    """Takes a processor's place in a meta pipeline.

    Qwen-Image 2.1's constructor tokenizes its system prompt, and the real processor can't load without torchvision.
    """

    tokenizer = SimpleNamespace(encode=lambda text: [0])

    def apply_chat_template(self, messages: Any, **options: Any) -> list[list[int]]:
        return [[]]


def cast_as_loaded(network: nn.Module, dtype: torch.dtype) -> None:
    """`from_pretrained` casts only what a checkpoint stores."""
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if _stays_float32(network, name, dtype) else dtype)


def _stays_float32(network: Any, name: str, dtype: torch.dtype) -> bool:
    """A model's class lists the layers to keep in float32. transformers keeps most of them only under float16."""
    if isinstance(network, diffusers.ModelMixin):
        return any(part in name.split(".") for part in network._keep_in_fp32_modules or ())
    parts = list(network._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        parts += network._keep_in_fp32_modules or ()
    return any(part in name for part in parts)


def _left_out_of_index(files: list[Path]) -> set[str]:
    """The tensors in a sharded network's files that its index doesn't list, and that diffusers never reports."""
    indexes = files[0].parent.glob("*.safetensors*.index*.json")
    listed = [json.loads(index.read_text())["weight_map"] for index in indexes]
    left_out: set[str] = set()
    for path in files:
        for names in listed:
            if path.name in names.values():
                with safe_open(path, "pt") as file:
                    left_out |= set(file.keys()) - names.keys()
    return left_out


def _is_part(entry: Any) -> bool:
    """Whether an entry of model_index.json is [library, class], and not an option of the pipeline."""
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(item, str | None) for item in entry)


def _classes(key: Any) -> tuple[Any, Any]:
    """The family class and the pipeline class for the `_class_name` of a model_index.json."""
    key = str(key)  # a pipeline that brings its own code has a list here
    family = family_class(key) if key in registry() else None
    pipeline_class = (family and family.pipeline_class) or getattr(diffusers, key, None)
    if pipeline_class is None:
        raise ConfigError(f"diffusers {diffusers.__version__} has no pipeline {key}.", "model")
    if family is None and not GenericPipeline.suits(pipeline_class):
        raise ConfigError(f"{key} is not supported: it has no family, and is not a text-to-image pipeline.", "model")
    return family or GenericPipeline, pipeline_class
