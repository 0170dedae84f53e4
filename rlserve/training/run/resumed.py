"""A run goes on as it began, also where rlserve reads the same config and prompt files differently for a new one."""

from collections.abc import Mapping
from typing import Any

from rlserve.diffusion.settings import Profile
from rlserve.training.config import TrainConfig, UpdateSettings
from rlserve.training.rollouts.curriculum import Curriculum
from rlserve.training.run.saved_settings import COLUMNS, NEGATIVES

Saved = Mapping[str, Any]  # the `run.json` of a run that has trained; empty for a new run


def _is_earlier(saved: Saved) -> bool:
    """Whether an earlier release began the run. Its `run.json` has no fingerprint of the negative prompts."""
    return bool(saved) and NEGATIVES not in saved


def with_its_clip_range(config: TrainConfig, saved: Saved) -> TrainConfig:
    """A run of guard or awm that began with GRPO's clip range as its default keeps it."""
    shared = UpdateSettings().clip_range
    began_with_it = _is_earlier(saved) and saved.get("update.clip_range") == shared
    return config.with_clip_range(shared) if began_with_it and not config.sets_clip_range else config


def read_curriculum(config: TrainConfig, saved: Saved) -> Curriculum:
    """A run that has trained without its rows' negative prompts goes on without them."""
    if not _is_earlier(saved):
        return Curriculum(config)
    without = Curriculum(config, row_negatives=False)
    used = COLUMNS in saved and any("negative_prompt" in row.metadata for row in (*without.rows, *without.held_out))
    return Curriculum(config) if used else without


def guidance_in_effect(config: TrainConfig, curriculum: Curriculum, profile: Profile, saved: Saved) -> dict[str, Any]:
    """In place of guidance settings that had no effect when the run began, and would now be applied or refused."""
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
