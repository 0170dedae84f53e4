"""Helpers for tests that run the trainer."""

import json
from pathlib import Path
from typing import get_args, get_origin

import torch
from safetensors.torch import load_file

from rlserve.algorithms import ALGORITHMS
from rlserve.config import Strict, parse
from rlserve.training import loop
from rlserve.training.config import TrainConfig

SHIPPED = Path(__file__).parents[2] / "configs" / "train"
SHAPES = Path(__file__).parents[2] / "examples" / "shapes"
# The shipped configs that set `ranks`, each with the toy of its model.
ON_SEVERAL_GPUS = {
    "flow_grpo_qwen_image_8gpus": "qwen",
    "flow_grpo_qwen_image_full": "qwen",
    "flow_grpo_wan_a14b": "wan-a14b",
}
SMALL = {"rollout": {"groups": 2, "n": 2, "steps": 2, "same_noise": False}, "grid": {"images": 1}}
EXTRAS = {
    "grpo": {},
    "guard": {},
    "nft": {"nft": {"decay_rate": 0.2}},
    "awm": {"awm": {"ema_kl": 1}, "update": {"clip_range": 1}},
    "dpo": {"dpo": {"reference_every": 2}},
    "art": {},
}


def settings(model, **changes):
    """A small job for the toy SD3. A dict changes only the settings that it names."""
    values = {
        "model": str(model),
        "reward": "color:red",
        "prompts": str(SHIPPED / "prompts.txt"),
        "steps": 2,
        "dtype": "float32",
        "lora": {"rank": 4, "alpha": 8, "targets": ["to_v", "proj_out"]},
        "rollout": {"groups": 2, "n": 4, "steps": 3, "guidance_scale": 1, "max_sequence_length": 8, "same_noise": True},
        "update": {"learning_rate": 0.01},
        "grid": {"images": 2},
    }
    if changes.get("full"):
        values |= {"lora": {}, "update": {"learning_rate": 0.001}}
    return merged(values, changes)


def leaves(kind, prefix=""):
    """Every setting's dotted name and field, through all sections."""
    for each in ALGORITHMS.values() if kind is TrainConfig else ():
        yield from leaves(each.section_class, f"{each.section_name}.") if each.section_class else ()
    for name, field in kind.model_fields.items():
        choices = (field.annotation, *get_args(field.annotation))
        section = next((each for each in choices if isinstance(each, type) and issubclass(each, Strict)), None)
        is_section = section and get_origin(field.annotation) is not dict
        yield from leaves(section, f"{prefix}{name}.") if is_section else [(prefix + name, field)]


def merged(values, changes):
    return values | {
        key: values[key] | value if isinstance(value, dict) and isinstance(values.get(key), dict) else value
        for key, value in changes.items()
    }


def job(model, **changes):
    return parse(TrainConfig, settings(model, **changes))


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def metrics(out, name="metrics.jsonl"):
    return [json.loads(line) for line in (out / name).read_text().splitlines()]


def weights(out):
    """The trained adapter or full weights, as one tensor."""
    files = [*out.glob("adapter/adapter_model.safetensors"), *out.glob("weights/*/*.safetensors")]
    tensors = {(file.parent, key): tensor for file in files for key, tensor in load_file(file).items()}
    return torch.cat([tensors[key].flatten() for key in sorted(tensors)])


def untimed(records):
    return [
        {key: value for key, value in each.items() if "seconds" not in key and key != "version"} for each in records
    ]


def fail_in_update(patch, number):
    """After that update has changed the weights and the averages."""
    update, calls = loop.update, []

    def failing(algorithm, *args):
        calls.append(update(algorithm, *args))
        if len(calls) == number:
            algorithm.after_update(number, {})
            if "ema" in algorithm.averages:
                algorithm.averages["ema"].update(0.5)
            raise KeyboardInterrupt
        return calls[-1]

    patch.setattr(loop, "update", failing)
