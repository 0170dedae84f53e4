"""What keeps a resumed run the same run.

`run.json` has the settings that decide what the run learns, and `model.json` its base weights. A resume that differs
in either is refused. Where an earlier release read a config or prompt file differently, its runs go on as they began.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import rlserve
from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.models import open_model, resolve_revision
from rlserve.diffusion.settings import Profile, fingerprint
from rlserve.errors import ConfigError, StorageError
from rlserve.files import write_file
from rlserve.lora import Adapter
from rlserve.rewards import redact
from rlserve.rewards.identity import code_digest
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum
from rlserve.training.model import dtype_of
from rlserve.training.sections import UpdateSettings

FORMAT = 1
COLUMNS, _NEGATIVES, INPUT_IMAGES = "prompts.columns", "prompts.negative_prompts", "prompts.input_images"
_NUMBERS = "prompts.numbers"
DRAFT = "service.draft."  # these are the service's own, and so are compared once it runs

# A run may go on under other values of these, since they don't change what it learns.
_FREE: dict[str, Any] = {
    **dict.fromkeys(("steps", "name", "service", "connect", "application", "grid", "checkpoint"), True),
    **dict.fromkeys(
        ("sleep", "trackers", "durable", "deltas", "max_unscored", "allow_changed_reward", "ranks", "shard"), True
    ),
    "update": {"micro_batch_size", "gradient_checkpointing", "compile"},
    "ema": {"name"},
    "evaluation": {"every", "reward"},  # its prompts, and its reward as added below, must stay for comparisons
}
# These do change what it learns, and so a change is recorded.
_SCHEDULE_STEPS, _CODE = "update.schedule.steps", "algorithm.code"
MAY_CHANGE = ("update.learning_rate", "update.schedule.", _CODE)
Changes = dict[str, tuple[Any, Any]]  # each setting's earlier and present value
_MODEL_RECORD = "model.json"
Saved = Mapping[str, Any]  # the `run.json` of a run that has trained; empty for a new run


class SavedSettings:
    """The contents of `run.json`, by dotted name."""

    def __init__(self, config: TrainConfig, curriculum: Curriculum, start: Adapter | None) -> None:
        values = config.model_dump(mode="json", exclude=_FREE)
        given = config.model_dump(mode="json", exclude=_FREE, exclude_defaults=True)
        if (section := config.algorithm_section) is not None:
            values[config.algorithm_class.section_name] = section.model_dump(mode="json")
            given[config.algorithm_class.section_name] = section.model_dump(mode="json", exclude_defaults=True)
        values["model"], values["algorithm"] = config.as_written(config.model), config.as_written(config.algorithm)
        values["update"]["optimizer"]["kind"] = config.as_written(config.update.optimizer.kind)
        values["reward"] = _rewards(config)
        values[_CODE] = code_digest(config.algorithm) if ":" in config.algorithm else None
        values[_SCHEDULE_STEPS] = None if config.update.schedule.kind == "constant" else config.steps
        # Files count by their content, so they may move.
        values["prompts"] = config.prompts and fingerprint([row.prompt for row in curriculum.rows])
        values[COLUMNS] = fingerprint([row.metadata for row in curriculum.rows])
        values[_NUMBERS] = curriculum.numbers
        values[_NEGATIVES] = fingerprint([row.negative_prompt for row in curriculum.rows])
        for setting in ("start_from", "under"):
            values["lora"][setting] = start.digest if start is not None and values["lora"][setting] else None
        if any(row.images for row in curriculum.rows):
            values[INPUT_IMAGES] = fingerprint([row.digests for row in curriculum.rows])
        if config.evaluation:
            values["evaluation"]["prompts"] = held_out_fingerprint(curriculum)
        if config.held_out:
            values["evaluation"]["reward"] = _rewards(config.held_out)
        self.values = dict(flattened(values))
        self._model = Path(config.model)

        self._not_default = {key for key, _ in flattened(given)}
        # A section that is off by default, such as `ema`, is a change even if all of its settings are defaults.
        sections = ("reward.", "ema.", "evaluation.", INPUT_IMAGES)
        self._not_default |= {key for key in self.values if key.startswith(sections)}
        self._not_default |= {_SCHEDULE_STEPS} if values[_SCHEDULE_STEPS] else set()

    def changes_from(self, saved: Mapping[str, Any], path: Path) -> Changes:
        """How these settings differ from those read from `path`."""
        before, now = dict(saved), self.values
        if (found := before.pop("format", 1)) != FORMAT:
            raise ConfigError(f"{path} has format {found}; this rlserve reads format {FORMAT}", "out")
        if Path(str(before.get("model"))).expanduser().resolve() == self._model.resolve():
            before["model"] = now["model"]  # the same folder, by another path
        before = {key: value for key, value in before.items() if not key.startswith(DRAFT)}
        changes = {key: (value, now.get(key)) for key, value in before.items() if value != now.get(key)}
        # A setting that the file lacks was added to rlserve since, and its default is what the run did.
        return changes | {key: ("unset", now[key]) for key in now if key in self._not_default and key not in before}


def held_out_fingerprint(curriculum: Curriculum) -> str:
    return fingerprint([[row.prompt, row.negative_prompt, row.metadata, *row.digests] for row in curriculum.held_out])


def _rewards(config: TrainConfig) -> str | dict[str, Any]:
    """Each reward's spec and weight. Whether the trainer or its service computes it makes no difference."""
    if isinstance(config.reward, str):
        return redact(config.as_written(config.reward))
    specs = {name: redact(config.as_written(spec)) for name, spec in config.reward_specs.items()}
    return {
        name: {"spec": specs.get(name), "weight": entry.weight} | ({"per_group": True} if entry.per_group else {})
        for name, entry in config.rewards.items()
    }


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def choose_revision(config: TrainConfig, out: Path) -> str | None:
    """The commit to train on: the one that the run in `out` began with, else a running service's, else the Hub's."""
    record = read_record(out / _MODEL_RECORD)
    if record.get("asked") == [config.model, config.revision]:
        return resolve_revision(config.model, record["revision"])
    revision = resolve_revision(config.model, config.revision)
    if revision is not None and config.revision is None and config.connect:
        with rlserve.connect(config.connect, name=config.application) as client:
            return client.status()["revision"] if client.model == config.model else revision
    return revision


def record_base(config: TrainConfig, revision: str | None, checksum: str, out: Path, resuming: bool) -> None:
    """Notes the `base_checksum` of the trained denoisers, and refuses to resume on other base weights."""
    before = read_record(out / _MODEL_RECORD).get("checksum", checksum) if resuming else checksum
    # Earlier releases counted an untrained denoiser too, which doubles the number of weights.
    comparable = checksum
    if before.startswith(f"{2 * int(checksum.partition(':')[0])}:"):
        with open_model(config.model, revision, config.variant) as checkpoint:
            dtype = getattr(torch, dtype_of(config))
            denoisers = {name: checkpoint.network(name, dtype, "cpu") for name in checkpoint.denoisers}
        comparable = base_checksum(denoisers, "bfloat16")
    if before != comparable:
        raise ConfigError(
            f"the run in {out} began on other base weights than {config.model} holds now: restore those, "
            "or choose another --out",
            "model",
        )
    record = {"asked": [config.model, config.revision], "revision": revision, "checksum": checksum}
    write_json(out / _MODEL_RECORD, record)


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_file(path, (json.dumps(record, indent=2) + "\n").encode(), durable=True)


def read_record(path: Path) -> dict[str, Any]:
    """Gives an empty record for a run that began without this file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({error}). Remove it to go on without its check") from None


def _is_earlier(saved: Saved) -> bool:
    """Whether an earlier release began the run. Its `run.json` has no fingerprint of the negative prompts."""
    return bool(saved) and _NEGATIVES not in saved


def with_its_clip_range(config: TrainConfig, saved: Saved) -> TrainConfig:
    """Earlier releases gave guard and awm GRPO's default clip range. A run that began with it keeps it."""
    shared = UpdateSettings().clip_range
    began_with_it = _is_earlier(saved) and saved.get("update.clip_range") == shared
    return config.with_update_defaults({"clip_range": shared}) if began_with_it else config


def read_curriculum(config: TrainConfig, saved: Saved) -> Curriculum:
    """A run that has trained without its rows' negative prompts, or with a table's numbers as text, goes on so."""
    numbers = saved.get(_NUMBERS, not saved)
    if not _is_earlier(saved):
        return Curriculum(config, numbers=numbers)
    without = Curriculum(config, row_negatives=False, numbers=numbers)
    used = COLUMNS in saved and any("negative_prompt" in row.metadata for row in without.all_rows)
    return Curriculum(config, numbers=numbers) if used else without


def guidance_in_effect(config: TrainConfig, curriculum: Curriculum, profile: Profile, saved: Saved) -> dict[str, Any]:
    """Overrides for guidance settings that had no effect when the run began, and that a new run applies or refuses."""
    if not _is_earlier(saved):
        return {}
    rollout, settings = config.rollout, dict[str, Any]()
    if (default := profile.defaults.get("true_cfg_scale")) is not None:
        if curriculum.rows[0].negative_prompt is None and rollout.true_cfg_scale:
            settings["true_cfg_scale"] = 1.0
        elif rollout.true_cfg_scale is None and default <= 1:
            settings["true_cfg_scale"] = default
    if profile.ignores_guidance:
        settings["guidance_scale"] = None
    if rollout.guidance_scale is not None and rollout.guidance_scale <= 1:
        settings["guidance_scale_2"] = None
    return settings
