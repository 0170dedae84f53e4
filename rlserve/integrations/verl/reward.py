"""verl-omni's `custom_reward_function` for a reward that the job's service serves, and reward managers for it."""

import math
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.server import GROUP, INPUT_IMAGES, ask_server
from rlserve.prompt_columns import as_json


def __getattr__(name: str) -> type:
    """verl-omni's reward manager of this name, extended to tell the reward function which group a sample is in."""

    async def run_single(self: Any, data: Any) -> Any:
        row, n = data[0].non_tensor_batch, self.config.actor_rollout_ref.rollout.n
        # A data set may bring its own uids, and repeat them. The v1 trainer has no index, but makes each uid itself.
        number, place = divmod(row["_rollout_seed_global_idx"], n) if "_rollout_seed_global_idx" in row else (0, None)
        group = None if data.meta_info.get("validate") else (f"{row['uid']}/{number}", n, place)
        data.non_tensor_batch["extra_info"] = np.array([{**row.get("extra_info", {}), GROUP: group}])
        return await base.run_single(self, data)

    if not name.endswith("RewardManager"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    base = pkgutil.resolve_name(f"verl_omni.reward_loop.reward_manager:{name}")
    return type(name, (base,), {"run_single": run_single})


async def compute_score(
    *,
    reward: str,
    solution_image: Tensor,
    ground_truth: Any = None,
    data_source: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    outputs: str | Sequence[str] = (),
    **_: Any,
) -> float | dict[str, float]:
    """Scores one uint8 image [3, H, W] or video [T, 3, H, W].

    `reward` and the `outputs` to log come from the job's settings, and the rest from verl-omni.
    """
    # verl-omni adds the rollout's latents, embeddings and named artifacts to the row's own `extra_info`.
    given = (extra_info or {}).items()
    row = {key: value for key, value in given if not isinstance(value, Tensor) and not key.startswith("media_artifact")}
    files, group = list(row.pop(INPUT_IMAGES, ())), row.pop(GROUP, None)
    metadata = as_json(row | {"ground_truth": ground_truth, "data_source": data_source})
    # verl-omni doesn't pass the prompt. Its data sets repeat it in one of these places, as the job has checked.
    prompt = metadata.get("raw_prompt") or metadata["ground_truth"]
    if not prompt or not isinstance(prompt, str):
        raise InvalidRequestError(
            f"the reward {reward} needs the prompt as text in the row's extra_info.raw_prompt or "
            f"reward_model.ground_truth, not {prompt!r:.60}",
            "prompts",
        )
    # A slice of a batch would be pickled with the whole batch's memory.
    found = await ask_server("score", reward, (solution_image.cpu().clone(), prompt, metadata, files), group)
    # verl-omni logs a dict's other entries, which all samples must have, and a plain number as `acc`.
    keys = [f"{reward}/{key}" for key in ([outputs] if isinstance(outputs, str) else outputs)]
    logged = {key: found.get(key, math.nan) for key in keys}
    return {"score": found[reward], "acc": found[reward], **logged} if logged else found[reward]
