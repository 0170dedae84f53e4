"""Say whether a training job fits its GPUs, or an adapter its model, without Ray or the model's weights."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, get_args

from rlserve.config import Dtype, GiB, ServeConfig, in_units
from rlserve.errors import AdapterError, ConfigError, TooLargeError, listing

if TYPE_CHECKING:
    from rlserve.lora import Adapter

_SETTINGS_FOR_FLAGS = {"model": "model", "revision": "revision", "dtype": "dtype", "offload": "service.offload"}
_ASSUMED_GIB = 80  # where the machine has no GPU to ask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", help="a training config, or with --model an adapter: a PEFT folder or a .safetensors file"
    )
    job = parser.add_argument_group("for a training config")
    job.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="as in `rlserve train`")
    job.add_argument("--gpus", type=int, metavar="N", help="the job's GPUs (default: its ranks, or else 1)")
    job.add_argument(
        "--gpu-memory", type=float, metavar="GiB", help=f"per GPU (default: this machine's, or else {_ASSUMED_GIB})"
    )
    model = parser.add_argument_group("for a model or an adapter")
    model.add_argument("--model", help="a Hugging Face id or a diffusers folder")
    model.add_argument("--revision", help="its branch, tag or commit")
    model.add_argument(
        "--dtype", choices=get_args(Dtype), help="the model's dtype in the estimate (default: bfloat16, as on a GPU)"
    )
    offload = get_args(ServeConfig.model_fields["offload"].annotation)[0]
    model.add_argument("--offload", nargs="+", action="extend", choices=get_args(offload), help="as in `rlserve serve`")


def run(args: argparse.Namespace) -> int:
    if args.path is not None and args.path.endswith((".yaml", ".yml")):
        for name, setting in _SETTINGS_FOR_FLAGS.items():
            if getattr(args, name) is not None:
                raise ConfigError(f"--{name} doesn't apply to a training config: write {setting}=VALUE after the file")
        return _check_job(args)
    if args.model is None:
        raise ConfigError("give a training config that ends in .yaml, or --model with or without an adapter")
    if args.overrides or args.gpus is not None or args.gpu_memory is not None:
        raise ConfigError("KEY=VALUE, --gpus and --gpu-memory apply to a training config; --model takes one adapter")
    return _check_model(args)


def _check_job(args: argparse.Namespace) -> int:
    from rlserve.diffusion.models import check_parallel
    from rlserve.rewards import check_rows
    from rlserve.training.config import load_config
    from rlserve.training.curriculum import Curriculum
    from rlserve.training.launch import check_gpus
    from rlserve.training.memory import USABLE, Planner
    from rlserve.training.model import read_start
    from rlserve.training.preflight import check_job

    config = load_config(args.path, args.overrides)
    if args.gpus is not None and args.gpus < 1:
        raise ConfigError(f"--gpus is {args.gpus}, and must be at least 1")
    gpu_bytes = _gpu_bytes(args.gpu_memory)
    check_gpus(config, args.gpus or 0)
    ranks = config.ranks or args.gpus or 1  # without the setting, as if torchrun started one on each GPU
    curriculum = Curriculum(config)
    check_job(config, curriculum, ranks, {})
    check_parallel(config.serve_config())
    for name, spec in config.reward_specs.items():
        check_rows(spec, *curriculum.prompts_and_metadata(name))
    planner = Planner(config, curriculum, read_start(config))
    plan = planner.plan(config, ranks, gpu_bytes)

    print(f"With {ranks} rank{'s' * (ranks > 1)} on GPUs of {in_units(gpu_bytes)}, {plan.layout.describe()}.")
    print(*_table("on each GPU", plan.phases), sep="\n")
    if plan.host:
        waiting = " and ".join(f"{in_units(size)} for the {name}" for name, size in plan.host.items())
        print(f"For each GPU, host memory holds {waiting}.")
    if config.ranks is None and ranks > 1:
        print(f"To have {ranks} ranks, set ranks={ranks}, or start the job with torchrun.")
    if not planner.counts_service:
        print("The service isn't counted, since the job doesn't start it on these GPUs.")
    print("These sizes are calculated on the meta device. Served rewards and your own reward code aren't counted.")
    verdict = f"it needs {in_units(plan.peak)}, and may use {in_units(USABLE * gpu_bytes)}, which is {USABLE:.0%}"
    if plan.fits(gpu_bytes):
        print(f"The job fits: {verdict}.")
        return 0
    print(f"The job won't fit: {verdict}.", planner.advice(config, ranks, gpu_bytes), sep="\n")
    return 1


def _gpu_bytes(gibibytes: float | None) -> float:
    import torch

    from rlserve import devices

    if gibibytes is None:
        return (devices.has_gpu() and devices.total_bytes(torch.device("cuda"))) or _ASSUMED_GIB * GiB
    if not 0 < gibibytes < math.inf:
        raise ConfigError(f"--gpu-memory is {gibibytes:g}: give each GPU's memory in GiB, such as {_ASSUMED_GIB}")
    return gibibytes * GiB


def _check_model(args: argparse.Namespace) -> int:
    """An adapter is read as a publish would read it, so it is refused here with the same error."""
    from rlserve.diffusion.models import inspect_model
    from rlserve.lora.formats import read_adapter

    _, table = inspect_model(args.model, args.revision)
    if args.path is None:
        print(*_memory_lines(args, 0), sep="\n")
        return 0
    try:
        adapter = read_adapter(args.path, table=table)
        adapter.check_finite()
    except (AdapterError, TooLargeError) as error:
        print(f"{args.path} would be refused: {error}")
        return 1
    print(*_memory_lines(args, adapter.nbytes), "", *_adapter_lines(args.path, adapter), sep="\n")
    return 0


def _adapter_lines(path: str, adapter: Adapter) -> list[str]:
    layers = adapter.layers
    dtypes = (dtype for dtype, _ in Counter(layer.a.dtype for layer in layers).most_common())
    rows = [
        ("adapter", path),
        ("format", adapter.format + (", DoRA" if any(layer.magnitude for layer in layers) else "")),
        ("size", f"{adapter.nbytes:,} bytes, {' and '.join(dtypes)}"),
        ("digest", adapter.digest),
        ("ranks", _counted(layer.rank for layer in layers)),
        ("scales", _counted(layer.scale for layer in layers)),
        ("layers", f"{len(layers)} of {len(layers)} bind"),
        *(("binds", kind) for kind in _kinds(layer.name for layer in layers)),
        *(("replaces", kind) for kind in _kinds(sorted(adapter.whole_shapes))),
        *(("note", note) for note in adapter.notes),
        ("result", "fits the model"),
    ]
    return [f"{label:<8} {text}" for label, text in rows]


def _kinds(names: Iterable[str]) -> list[str]:
    kinds = Counter(".".join("*" if part.isdecimal() else part for part in name.split(".")) for name in names)
    return [f"{kind} ({count})" for kind, count in kinds.items()]


def _counted(values: Iterable[float]) -> str:
    counts = Counter(values).most_common()
    return listing((f"{value:g} ({count} layer{'s' * (count != 1)})" for value, count in counts), 8)


def _memory_lines(args: argparse.Namespace, adapter_bytes: int) -> list[str]:
    import torch

    from rlserve.diffusion.loading.memory import weigh

    dtype = args.dtype or "bfloat16"
    weights = weigh(args.model, getattr(torch, dtype), args.revision, args.offload or ())
    replica = weights.on_device | ({"adapter": adapter_bytes} if adapter_bytes else {})
    lines = _table(f"weights in {dtype}", {"replica": replica})
    if args.offload:
        whole = in_units(sum(weights.components.values()))
        lines.append(f"The table shows what offload leaves on the device. Allow {whole} of host memory.")
    for name, known in weights.quantised.items():
        how = "so its size is approximate" if known else "in a format of unknown size, so it is counted unquantised"
        lines.append(f"The {name} is quantised, {how}.")
    left_out = "Activations aren't counted, nor are caches and CUDA's own memory: leave room for them."
    return [*lines, left_out, "For a trainer's memory, with activations, run `rlserve check JOB.yaml`."]


def _table(title: str, columns: dict[str, dict[str, int]]) -> list[str]:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [(title, list(columns))]
    rows += [(name, [in_units(each[name]) if name in each else "" for each in columns.values()]) for name in names]
    rows.append(("total", [in_units(sum(each.values())) for each in columns.values()]))
    width = max(20, *(len(label) for label, _ in rows))
    return [f"{label:<{width}}{''.join(cell.rjust(12) for cell in cells)}".rstrip() for label, cells in rows]
