"""Which served rewards a verl-omni job uses, and the settings under which they can't work."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlserve.errors import ConfigError
from rlserve.integrations.verl.job import OPTIONS, VerlJob
from rlserve.prompts import is_chat

_MODULE = "rlserve/integrations/verl/reward"
_IGNORES_THE_PROMPT = re.compile(r"(ocr|compressibility)$|(color|classifier):")  # `ocr` reads `ground_truth`


def with_rewards(job: VerlJob, settings: Mapping[str, Any], data: Mapping[str, Any] | None = None) -> VerlJob:
    """`settings` and `data` are the sections `reward` and `data` of verl-omni's configuration."""
    if not (names := _names(settings)):
        return job
    if job.shares_gpus and job.sleeps:
        _check_scored_while_awake(settings)
    job = replace(job, rewards=tuple(names), row_without_prompt=next(_rows_without_prompt(data or {}), None))
    if not job.options.attach:
        rewards = (job.serve.get("rewards") or {}).items()
        specs = {name: each if isinstance(each, str) else each["spec"] for name, each in rewards}
        check_served(job, specs, f"{OPTIONS}.serve.rewards")
    return job


def check_served(job: VerlJob, specs: Mapping[str, str], where: str) -> None:
    """`specs` has the service's rewards, by name."""
    if missing := [name for name in job.rewards if name not in specs]:
        raise ConfigError(f"the job scores with {', '.join(missing)}, and {where} has {', '.join(specs) or 'none'}")
    for name in job.rewards:
        if job.row_without_prompt and not _IGNORES_THE_PROMPT.match(specs[name]):
            raise ConfigError(
                f"the reward {name} would be given the wrong prompt: {job.row_without_prompt}. "
                "Put each row's prompt in its extra_info.raw_prompt"
            )


def _check_scored_while_awake(settings: Mapping[str, Any]) -> None:
    """verl-omni scores each sample as it is made, unless it must first free the GPUs for a reward model."""
    model = settings.get("reward_model") or {}
    stay_awake = f"actor_rollout_ref.rollout.free_cache_engine=False, or name a running service in {OPTIONS}.attach"
    if settings.get("models"):
        raise ConfigError(
            f"with reward.models, verl-omni scores while rlserve and its rewards are asleep. Set {stay_awake}"
        )
    if model.get("enable") and not model.get("enable_resource_pool"):
        raise ConfigError(
            "with a reward model on the trainer's GPUs, verl-omni scores while rlserve and its rewards are asleep. "
            f"Set reward.reward_model.enable_resource_pool=True or {stay_awake}"
        )


def _rows_without_prompt(data: Mapping[str, Any]) -> Iterator[str]:
    """Describes each row that lacks `raw_prompt`, and whose `ground_truth`, which stands in, isn't its prompt."""
    for setting in ("train_files", "val_files"):
        files = data.get(setting) or []
        for file in [files] if isinstance(files, str) else files:
            key = data.get("prompt_key") or "prompt"
            for number, row in enumerate(_read(Path(file).expanduser(), [key, "reward_model", "extra_info"]), 1):
                if (row.get("extra_info") or {}).get("raw_prompt") or (prompt := _prompt_text(row.get(key))) is None:
                    continue
                if str(truth := (row.get("reward_model") or {}).get("ground_truth")).strip() != prompt:
                    yield f"row {number} of {file} asks for {prompt!r:.80}, and its ground_truth is {truth!r:.80}"


def _read(file: Path, columns: list[str]) -> Iterator[dict[str, Any]]:
    """The rows of a local Parquet, JSON or JSON Lines file. verl also takes remote ones, which aren't fetched here."""
    if not file.is_file():
        return
    if file.suffix in (".json", ".jsonl"):
        text = file.read_text(encoding="utf-8").strip()
        yield from json.loads(text) if text.startswith("[") else map(json.loads, filter(str.strip, text.split("\n")))
    elif file.suffix == ".parquet":
        import pyarrow.parquet  # verl needs it too

        with pyarrow.OSFile(str(file)) as opened:
            for rows in pyarrow.parquet.ParquetFile(opened).iter_batches(columns=columns):  # without the images
                yield from rows.to_pylist()


def _prompt_text(chat: Any) -> str | None:
    """What the last message says after the tags that stand for its images."""
    if not is_chat(chat):
        return chat.strip() if isinstance(chat, str) else None
    content = chat[-1]["content"]
    text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    return text.rpartition("<image>")[2].strip()


def _names(settings: Mapping[str, Any]) -> list[str]:
    found = {}  # from the setting that names a reward to its value
    if _is_ours(custom := settings.get("custom_reward_function") or {}):
        found["reward.custom_reward_function.reward_kwargs.reward"] = (custom.get("reward_kwargs") or {}).get("reward")
    # A newer verl-omni copies its `scorers` to `reward_functions`. The user wrote only the first.
    section = "scorers" if settings.get("scorers") else "reward_functions"
    for key, entry in (settings.get(section) or {}).items():
        if not _is_ours(entry):
            continue
        if str(entry.get("required")).lower() != "true":
            raise ConfigError(f"set reward.{section}.{key}.required=True, or verl-omni scores a failure as 0")
        if section == "scorers":
            found[f"reward.scorers.{key}.kwargs.reward"] = (entry.get("kwargs") or {}).get("reward")
        else:
            found[f"reward.reward_functions.{key}.reward"] = entry.get("reward")
    for setting, name in found.items():
        if not name or not isinstance(name, str):
            raise ConfigError(f"set {setting} to the name of one of the service's rewards")
    return [str(name) for name in found.values()]


def _is_ours(function: Mapping[str, Any]) -> bool:
    """verl takes a module's name, with dots or slashes, or a file's path."""
    return (function.get("path") or "").removesuffix(".py").replace(".", "/").endswith(_MODULE)
