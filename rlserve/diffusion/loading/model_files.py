"""A model's files: in a diffusers folder, or in the Hugging Face cache at one commit."""

import contextlib
import logging
import threading
from pathlib import Path

import huggingface_hub
from huggingface_hub.file_download import repo_folder_name

from rlserve.errors import ConfigError, summary

log = logging.getLogger("rlserve")
_STEMS = ("diffusion_pytorch_model", "model")  # diffusers' and transformers' names for weights
_SHARD = "-?????-of-?????"
_HALF_VARIANTS = ("fp16", "bf16")
PROGRESS_SECONDS = 5.0


class ModelFiles:
    def __init__(self, model: str, revision: str | None = None, variant: str | None = None) -> None:
        """Resolves a Hub id's `revision` to a commit. Every later download is from that commit."""
        self.model = model
        self.variant = variant
        self.revision: str | None = None  # the commit; a folder has none
        self.folder = Path(model).expanduser()
        if self.folder.is_dir():
            if revision is not None:
                raise ConfigError(f"revision applies to a Hub id, and {model!r} is a folder.", "revision")
        elif self.folder.exists() or model.startswith(("/", ".", "~")):
            raise ConfigError(f"The model {model!r} is not a folder. Give a diffusers folder or a Hub id.", "model")
        else:
            self.folder = self._snapshot(revision, ["model_index.json"])
            self.revision = self.folder.name
        if not (self.folder / "model_index.json").is_file():
            raise ConfigError(
                f"The model {model!r} has no model_index.json, so it is not a diffusers pipeline.", "model"
            )

    def find(self, patterns: list[str]) -> list[Path]:
        """The files that match, downloaded first where the model is on the Hub."""
        if self.revision is not None and not huggingface_hub.is_offline_mode():
            done = threading.Event()
            threading.Thread(target=_log_until, args=(done, self.model), name="rlserve-download", daemon=True).start()
            try:
                self._snapshot(self.revision, patterns)
            finally:
                done.set()
        return sorted({file for pattern in patterns for file in self.folder.glob(pattern) if file.is_file()})

    def weights(self, subfolder: str) -> tuple[str | None, list[Path]]:
        """One network's variant, and its safetensors files.

        As in diffusers, a network that lacks the chosen variant takes the plain files. Where none was chosen and
        there are no plain files, the half-precision ones will do.
        """
        for variant in (self.variant, None) if self.variant else (None, *_HALF_VARIANTS):
            found = self.find([str(Path(subfolder, name)) for name in _weight_names(variant)])
            if files := [file for file in found if file.suffix == ".safetensors"]:
                return variant, files
        raise ConfigError(
            f"The model {self.model!r} has no safetensors weights in {self.folder / subfolder}. "
            "Pickled weights are never loaded; files named like model.VARIANT.safetensors need the setting variant.",
            "model",
        )

    def _snapshot(self, revision: str | None, patterns: list[str]) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self.model, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the Hub's errors have no common root
            raise ConfigError(
                f"The model {self.model!r} is not a folder, and can't be fetched from the Hugging Face Hub "
                f"(a gated model needs `hf auth login`): {summary(error)}",
                "model",
            ) from error


def _weight_names(variant: str | None) -> list[str]:
    """One file, or shards with their index. A variant's shards have two spellings, by the age of the library."""
    tag = f".{variant}" if variant else ""
    endings = [f"{tag}.safetensors", f"{tag}{_SHARD}.safetensors", f"{_SHARD}{tag}.safetensors"]
    endings += [f".safetensors.index{tag}.json", f".safetensors{tag}.index.json"]
    return [stem + ending for stem in _STEMS for ending in endings]


def downloaded_bytes(model: str) -> int:
    """How much of a Hub model this machine's cache holds, whichever process is fetching it. 0 for a folder."""
    blobs = Path(huggingface_hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"), "blobs")
    total = 0
    for file in blobs.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # renamed, since it has just been finished
            total += file.stat().st_size
    return total


def log_download(model: str, nbytes: int) -> None:
    log.warning("Downloading %s: %s MB so far", model, f"{nbytes / 1e6:,.1f}")


def _log_until(finished: threading.Event, model: str) -> None:
    while not finished.wait(PROGRESS_SECONDS):
        log_download(model, downloaded_bytes(model))
