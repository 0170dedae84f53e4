"""A batch under verl's names: one sample for an agent loop, or all of it as a `DataProto`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.families.base import FROM_IMAGES
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.sampling import Params

_FROM_CLEAN_LATENTS = ("diffusion_nft", "dpo")  # the algorithms that noise a finished sample themselves
_LATENT_LAYOUTS = {2: "LC", 3: "CHW", 4: "CTHW"}  # by the number of axes; L counts tokens


@dataclass
class VerlOutput:
    """The fields of verl-omni's `DiffusionOutput`. Importing that class would bring vLLM into the server."""

    diffusion_output: Tensor
    log_probs: Tensor | None = None
    stop_reason: str = "completed"
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = field(default_factory=dict)
    # A newer class has these too. They hold objects of verl-omni's, so ours go in `extra_fields`, already flattened.
    artifacts: dict[str, Any] = field(default_factory=dict)
    primary_artifact: str | None = None
    preview_artifact: str | None = None


def reply(batch: Batch, params: Params, algorithm: str) -> VerlOutput:
    """For a batch of one sample."""
    tensors = _conditioning(batch)
    if algorithm in _FROM_CLEAN_LATENTS or params.output_type == "both":
        tensors["latents_clean"] = batch.final_latents
    if algorithm in _FROM_CLEAN_LATENTS:
        tensors["train_timesteps"] = torch.tensor([batch.schedule.timesteps])
    else:
        tensors |= _trajectory(batch)
    # Clones, since a view is pickled with all of the buffer that it came in.
    fields = {name: tensor[0].clone() for name, tensor in tensors.items()}
    kind = _media_kind(batch)
    preview, latent = artifact_names(kind)
    media = {latent: batch.final_latents[0].clone()}
    if batch.pixels is not None:
        media[preview] = batch.pixels[0].clone()
    primary = latent if params.output_type == "latent" else preview
    declared: dict[str, Any] = {"global_steps": batch.step, "media_kind": kind}
    if fps := getattr(params, "frame_rate", None):
        declared["fps"] = fps
    if "requested_outputs" in params.model_fields_set:  # an older verl-omni would only keep a second copy of them
        declared |= _artifacts(media, primary, fps)
    log_probs = batch.log_probs[0].clone() if params.logprobs else None
    return VerlOutput(media[primary], log_probs, extra_fields=fields | declared)


def artifact_names(kind: str) -> tuple[str, str]:
    """What verl-omni calls a sample's pixels and its final latent."""
    return f"{kind}_preview", f"{kind}_latent"


def _media_kind(batch: Batch) -> str:
    return "image" if batch.settings.frames is None else "video"


def _artifacts(media: dict[str, Tensor], primary: str, fps: float | None) -> dict[str, Any]:
    """The tensors as verl-omni's named artifacts, each with what it is and the order of its axes."""
    specs: dict[str, dict[str, Any]] = {}
    preview = None
    for name, tensor in media.items():
        kind, _, role = name.partition("_")
        if role == "latent":
            specs[name] = {"modality": kind, "representation": "latent", "layout": _LATENT_LAYOUTS[tensor.ndim]}
        else:
            layout, preview = "TCHW"[-tensor.ndim :], name
            specs[name] = {"modality": kind, "representation": "decoded", "layout": layout, "fps": fps}
    tensors = {f"media_artifact__{name}": tensor for name, tensor in media.items()}
    return tensors | {"media_artifact_specs": specs, "primary_artifact": primary, "preview_artifact": preview}


def aborted(params: Params, step: int | None) -> VerlOutput:
    empty = torch.empty(0, dtype=torch.float32 if params.output_type == "latent" else torch.uint8)
    return VerlOutput(empty, stop_reason="aborted", extra_fields={"global_steps": step})


def to_dataproto(batch: Batch, rewards: Tensor | Sequence[float] | None = None) -> Any:
    """The batch as verl's `DataProto`, row for row, with `uid` naming each sample's group.

    With one reward for each sample, it is ready for verl's `compute_advantage`, with a step in the place of a token.
    """
    from verl import DataProto

    tensors = _conditioning(batch) | _trajectory(batch)
    tensors |= {
        "responses": batch.final_latents if batch.pixels is None else batch.pixels,
        "latents_clean": batch.final_latents,
        "rollout_log_probs": batch.log_probs,
        "response_mask": torch.ones_like(batch.step_indices),
        "step_indices": batch.step_indices,
        "seeds": batch.seeds,
    }
    if rewards is not None:
        # verl computes advantages in the rewards' dtype. In fp32 it magnifies the rounding of a group's mean, and
        # equal rewards get an advantage near 1.
        scores = torch.as_tensor(rewards, dtype=torch.float64, device=batch.log_probs.device)
        if scores.shape != (len(batch),):
            raise InvalidRequestError(f"rewards has shape {list(scores.shape)}, for {len(batch)} samples", "rewards")
        per_step = torch.zeros_like(batch.step_indices, dtype=torch.float64)
        per_step[:, -1:] = scores[:, None]
        tensors |= {"rm_scores": scores[:, None].float(), "token_level_rewards": per_step}
    rows = batch.prompt_index.tolist()
    per_prompt: dict[str, Sequence[Any]] = {"uid": batch.group_ids, "prompt": batch.prompts}
    per_prompt["media_kind"] = [_media_kind(batch)] * len(batch.prompts)
    columns = {name: np.fromiter((values[p] for p in rows), dtype=object) for name, values in per_prompt.items()}
    meta = {"adapter": batch.name, "version": batch.version, "digest": batch.digest, "global_steps": batch.step}
    return DataProto.from_dict(tensors, columns, meta)


def _trajectory(batch: Batch) -> dict[str, Tensor]:
    if (width := batch.step_indices.shape[1]) == 0:
        return {}
    if (batch.step_indices.diff(dim=1) > 1).any():  # verl-omni's one chain of latents can't hold a gap
        return {"latents": batch.latents, "next_latents": batch.next_latents, "all_timesteps": batch.timesteps}
    index = batch.state_index  # of a tree, whose samples share their latents
    chain = batch.states[:, : width + 1] if index is None else batch.states[index[:, : width + 1]]
    return {"all_latents": chain, "all_timesteps": batch.timesteps}


def _conditioning(batch: Batch) -> dict[str, Tensor]:
    """A row for each sample, padded to the longest prompt, with a mask for each sequence of embeddings."""
    rows = [dict(each) for each in batch.conditioning]
    images = [{name: each.shape for name, each in row.items() if name.startswith(FROM_IMAGES)} for row in rows]
    if any(shapes != images[0] for shapes in images):
        raise InvalidRequestError(
            "the prompts' input images differ in number or size, and a DataProto has one shape for each field: "
            "convert each of batch.groups()",
            "batch",
        )
    for row in rows:
        for name in row.keys() & {"prompt_embeds", "negative_prompt_embeds"}:
            row.setdefault(f"{name}_mask", row[name].new_ones(len(row[name]), dtype=torch.long))
    names = rows[0] if rows else ()
    return {name: _stacked([row[name] for row in rows])[batch.prompt_index] for name in names}


def _stacked(tensors: list[Tensor]) -> Tensor:
    return pad_sequence(tensors, batch_first=True) if tensors[0].ndim else torch.stack(tensors)
