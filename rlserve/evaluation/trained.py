"""What `rlserve generate` takes from a folder of `rlserve train`: its weights, its model and how it samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlserve.diffusion.settings import ImageOptions
from rlserve.errors import ConfigError
from rlserve.training import checkpoints
from rlserve.training.resuming import read_record

_NO_SIGMAS: dict[str, Any] = {"sigmas": None, "integer_timesteps": None}


class TrainingRun(NamedTuple):
    service: dict[str, Any]  # the settings of a service for its model
    checksum: str | None  # of its base weights in bfloat16; the earliest runs have none
    sampling: dict[str, Any]  # the options of its held-out evaluation


def run_of(path: str) -> TrainingRun | None:
    """The run that a path lies in. Its deepest weights are in checkpoints/step-000010/ema."""
    resolved = Path(path).resolve()
    records = ((folder, read_record(folder / "run.json")) for folder in (resolved, *resolved.parents[:3]))
    folder, settings = next((each for each in records if "rollout.steps" in each[1]), (resolved, {}))
    if not settings:
        return None
    if settings.get("lora.under"):
        raise ConfigError(
            f"{path} was trained on top of the adapter in lora.under, which its folder lacks, and a column can't be "
            "a stack. Publish both, and call client.generate(..., lora=[under, trained])"
        )
    base = read_record(folder / "model.json")
    service = {"model": base.get("asked", [settings["model"]])[0], "revision": base.get("revision")}
    service |= {name: settings.get(name) for name in ("variant", "dtype")}
    sampling = {name: settings.get(f"rollout.{name}") for name in (*ImageOptions.model_fields, "negative_prompt")}
    sampling |= {name: settings.get(f"rollout.{name}") or None for name in ("sigmas", "integer_timesteps")}
    if steps := settings.get("evaluation.steps"):
        sampling |= _NO_SIGMAS | {"steps": steps}
    return TrainingRun(service, base.get("checksum"), sampling)


def weights_in(path: str) -> str:
    """For a run's folder, or its `checkpoints` or `best`, the newest weights in it. Any other path is its own."""
    folder = Path(path)
    steps = checkpoints.saved(folder) or checkpoints.saved(folder / "checkpoints")
    found = [*reversed(steps.values()), folder / checkpoints.ADAPTER, folder / checkpoints.WEIGHTS]
    newest = next(filter(Path.is_dir, found), None) if steps or (folder / "run.json").exists() else folder
    if newest is None:
        raise ConfigError(f"the run in {path} has no checkpoint yet")
    return str(newest) if len(newest.parts) > 1 else f"./{newest}"  # a slash tells it from a name


def shared_sampling(runs: Sequence[TrainingRun], flags: dict[str, Any]) -> dict[str, Any]:
    """The runs' options under the command's flags. All columns get them, so the runs must agree."""
    schedule = _NO_SIGMAS if flags.keys() & {"steps", "flow_shift"} else {}
    first, *others = (run.sampling | schedule | flags for run in runs)
    if differing := [name for name in first if any(each[name] != first[name] for each in others)]:
        raise ConfigError(f"the runs differ in {', '.join(differing)}: choose for all columns with the flags")
    # A run samples by rollouts, whose deterministic steps may differ from those of the pipeline's own scheduler.
    return {name: value for name, value in first.items() if value is not None} | {"window": []}
