"""Keeps a run on the rewards that it began with: their code and their models, which `run.json` knows only by name."""

import json
from collections.abc import Mapping
from pathlib import Path

from rlserve.errors import ConfigError
from rlserve.files import write_file
from rlserve.training.run.base_model import read_record

RECORD = "rewards.json"


def changed_rewards(digests: Mapping[str, str], out: Path, allowed: bool) -> list[str]:
    """The names of those that differ from the run's. Unless that is `allowed`, any is refused."""
    recorded = read_record(out / RECORD)
    changed = [name for name, digest in digests.items() if recorded.get(name, digest) != digest]
    if changed and not allowed:
        raise ConfigError(
            f"the code or model of {', '.join(map(repr, changed))} has changed since the run in {out} began, so its "
            "scores can't be compared with the earlier ones. Restore the reward, choose another --out, or add "
            "allow_changed_reward=true to go on with the new one",
            "reward",
        )
    return changed


def record_rewards(digests: Mapping[str, str], out: Path, resuming: bool) -> None:
    """A reward whose replicas are down has no digest for the moment, and keeps its earlier one."""
    earlier = read_record(out / RECORD) if resuming else {}
    write_file(out / RECORD, json.dumps({**earlier, **digests}, indent=2).encode(), durable=True)
