"""Keeps a run on one base model: the same for every rank, for its service, and after every restart."""

import json
from pathlib import Path
from typing import Any

import rlserve
from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.models import resolve_revision
from rlserve.errors import ConfigError, StorageError
from rlserve.files import write_file
from rlserve.training.config import TrainConfig

RECORD = "model.json"


def choose_revision(config: TrainConfig, out: Path) -> str | None:
    """The commit to train on: the one that the run in `out` began with, else a running service's, else the Hub's."""
    record = read_record(out / RECORD)
    if record.get("asked") == [config.model, config.revision]:
        return resolve_revision(config.model, record["revision"])
    revision = resolve_revision(config.model, config.revision)
    if revision is not None and config.revision is None and config.connect:
        with rlserve.connect(config.connect, name=config.application) as client:
            return client.status()["revision"] if client.model == config.model else revision
    return revision


def record_base(config: TrainConfig, revision: str | None, model: Any, out: Path, resuming: bool) -> None:
    """Notes the run's base weights, and refuses to resume on others, as when a folder has been overwritten."""
    checksum = base_checksum(model, "bfloat16")  # the same whether they were loaded in float32 or bfloat16
    if resuming and read_record(out / RECORD).get("checksum", checksum) != checksum:
        raise ConfigError(
            f"the run in {out} began on other base weights than {config.model} holds now: restore those, "
            "or choose another --out",
            "model",
        )
    record = {"asked": [config.model, config.revision], "revision": revision, "checksum": checksum}
    write_file(out / RECORD, json.dumps(record, indent=2).encode(), durable=True)


def read_record(path: Path) -> dict[str, Any]:
    """Empty for a run that began without this file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({error}). Remove it to go on without its check") from None
