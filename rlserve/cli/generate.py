"""Make images or videos with the base model and with adapters, and a page that sets them side by side."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

import rlserve
from rlserve.cli import options
from rlserve.diffusion.settings import ImageOptions
from rlserve.errors import ConfigError, InvalidRequestError, NotFoundError, UnavailableError
from rlserve.prompt_columns import as_json, input_images_of, negative_prompt_of, refuse_pictures
from rlserve.prompts import read_rows
from rlserve.rewards import check_keys, check_rows, check_spec

log = logging.getLogger("rlserve")
_SAMPLING = {name: field for name, field in ImageOptions.model_fields.items() if name not in ("height", "width")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help="one prompt; an unconditional model needs none")
    source.add_argument("--prompts", metavar="FILE", help="text with one prompt a line, JSON, CSV, TSV or Parquet")
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        type=os.path.expanduser,
        metavar="NAME[@VERSION]|FOLDER",
        help="the service's adapter, or the folder of a run, a checkpoint or an adapter; repeat it to compare several",
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="an input image, for rows without their own"
    )
    parser.add_argument("--no-base", action="store_true", help="leave the base model out")
    parser.add_argument(
        "--out", type=Path, default="runs/images", metavar="DIR", help="the output folder (default: %(default)s)"
    )
    parser.add_argument("-n", type=_positive, default=1, help="images for each prompt (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="image i of every column uses SEED + i (default: 0)")
    parser.add_argument(
        "--reward",
        action="append",
        default=[],
        metavar="NAME|SPEC",
        help="one of the service's rewards, or a spec such as color:red or module:function; repeat it for more",
    )
    parser.add_argument("--batch-size", type=_positive, default=16, metavar="N", help="samples at once (default: 16)")
    sampling = parser.add_argument_group("sampling", "By default, those of the run in --lora, or the model's own.")
    sampling.add_argument("--size", type=_size, default={}, metavar="WxH", help="width and height, such as 512x512")
    sampling.add_argument("--negative-prompt", metavar="PROMPT", help="for rows without a negative_prompt of their own")
    for name, field in _SAMPLING.items():
        flag, metavar = f"--{name.replace('_', '-')}", name.removesuffix("_2").rpartition("_")[2].upper()
        if field.annotation == bool | None:
            sampling.add_argument(flag, action=argparse.BooleanOptionalAction, help=field.description)
        else:
            sampling.add_argument(flag, type=_parser(field.annotation), metavar=metavar, help=field.description)
    options.add_service(parser)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number above 0")
    return int(text)


def _parser(annotation: Any) -> Callable[[str], Any]:
    def value(text: str) -> Any:  # argparse names this function when it raises a ValueError
        return TypeAdapter(annotation).validate_python(text)

    return value


def _size(text: str) -> dict[str, int]:
    if not (found := re.fullmatch(r"(\d+)[xX×](\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} isn't WIDTHxHEIGHT, such as 512x512")
    return {"width": int(found[1]), "height": int(found[2])}


def run(args: argparse.Namespace) -> None:
    if args.no_base and not args.lora:
        raise ConfigError("--no-base leaves nothing to sample from; name a --lora")
    if re.search(r"\.(txt|jsonl?|ndjson|[ct]sv|parquet|pq)$", args.prompt or "", re.IGNORECASE):
        raise ConfigError(f"{args.prompt} would be drawn as a prompt; to read it, pass --prompts {args.prompt}")
    if args.prompt and os.path.isfile(f"{args.prompt}/run.json"):
        raise ConfigError(f"{args.prompt} would be drawn as a prompt; to sample from it, pass --lora {args.prompt}")
    if missing := [each for each in args.lora if "/" in each and not os.path.exists(each)]:
        raise ConfigError(f"--lora: there is no folder or file at {missing[0]}")
    rows = read_rows(args.prompts) if args.prompts else [{"prompt": args.prompt or ""}]
    prompts = [row.pop("prompt") for row in rows]
    metadata = [as_json(row) for row in rows]
    places = [f"{args.prompts}, prompt {i}" for i in range(1, len(rows) + 1)]
    negatives = [negative_prompt_of(where, row) for where, row in zip(places, metadata, strict=True)]
    names = [*_SAMPLING, "negative_prompt"]
    sampling = args.size | {name: value for name in names if (value := getattr(args, name)) is not None}

    from rlserve.evaluation.folder import Folder, Task
    from rlserve.evaluation.page import means
    from rlserve.evaluation.run import evaluate, is_served
    from rlserve.videos import FPS, require_encoder

    with _service(args) as client:
        loras, trained_on = args.lora, []
        if paths := [each for each in loras if _is_path(client, each)]:
            from rlserve.evaluation.trained import run_of, shared_sampling, weights_in  # it imports the trainer

            loras = [weights_in(each) if each in paths else each for each in loras]
            if runs := list(filter(None, map(run_of, paths))):
                sampling, trained_on = shared_sampling(runs, sampling), [run.checksum for run in runs if run.checksum]
                if any(negatives) and client.profile["negatives"]:
                    sampling.setdefault("negative_prompt", "")  # as a run does for the rows that have none
            for model in {run.service["model"] for run in runs} - {client.model}:
                log.warning("a run was trained on %s, and the service runs %s", model, client.model)
        if any(negatives) and not client.profile["negatives"]:
            log.warning("this model takes no negative prompt, so that column is only metadata")
            negatives = []
        kind = "video" if "frames" in client.profile["defaults"] else "image"
        if kind == "video":
            require_encoder()
        images = _input_images(args, client.profile, places, metadata)
        rewards = list(dict.fromkeys(args.reward))
        task = Task(
            client.model,
            prompts,
            loras,
            not args.no_base,
            args.n,
            args.seed,
            rewards,
            sampling,
            negative_prompts=negatives if any(negatives) else None,
            metadata=metadata if rewards and any(metadata) else None,
            served=[each for each in rewards if is_served(client, each, prompts[0], metadata[0])],
            input_images=images if any(images) else None,
        )
        check_keys(local := [each for each in rewards if each not in task.served])
        for spec in local:
            check_rows(spec, prompts, metadata)
        folder = Folder(args.out, task, client.profile["constants"].get("fps", FPS), trained_on)
        folder.prompt_file = args.prompts or ""
        results = evaluate(client, folder, args.batch_size, _progress)
    count, by_column = means(task, results)
    for column, found in by_column.items():
        scores = [f"mean reward {mean:.4g}" + f" ({label})" * (len(found) > 1) for label, mean in found.items()]
        print(", ".join([f"{column.label}: {count} {kind}{'s' * (count != 1)}", *scores]))
    print(f"open {args.out / 'index.html'}")


def _service(args: argparse.Namespace) -> "rlserve.Client":
    """The running service. If there is none, and none was named, it starts one for the run in --lora."""
    try:
        return options.connect(args)
    except UnavailableError:
        from rlserve.evaluation.trained import run_of

        named = args.url or os.environ.get("RLSERVE_URL") or not all(map(os.path.exists, args.lora))
        if named or not (run := next(filter(None, map(run_of, args.lora)), None)):
            raise
    for spec in args.reward:
        check_spec(spec)
    print(f"Starting a service for {run.service['model']}", file=sys.stderr)
    return rlserve.launch(**run.service, port=0, dashboard=False)


def _is_path(client: "rlserve.Client", lora: str) -> bool:
    """A word that is both a folder and one of the service's names means the name."""
    try:
        return os.path.exists(lora) and not client.policy(lora)
    except (InvalidRequestError, NotFoundError):
        return True


def _input_images(
    args: argparse.Namespace, profile: dict[str, Any], places: list[str], rows: list[dict[str, Any]]
) -> list[list[Path]]:
    """Each prompt's own, or else those of --image. A wrong number is refused here, where its row can be named."""
    least, most = profile["min_input_images"], profile["max_input_images"]
    folder = Path(args.prompts or ".").parent
    strict = not any(args.out.glob("*/*.png"))  # a run that has begun is finished as it began
    if not most:
        if args.image:
            raise ConfigError(f"{profile['family']} takes no input image", "image")
        for where, row in zip(places, rows, strict=True) if strict else ():
            refuse_pictures(where, row, folder, profile["family"])
        return []
    given = input_images_of("the command", {"image": args.image}, Path())
    images = []
    for where, row in zip(places, rows, strict=True):
        images.append(input_images_of(where, row, folder, strict) or given)
        if not least <= len(images[-1]) <= most:
            count = f"{least} to {most}" if least < most else str(least)
            raise ConfigError(
                f"{where if args.prompts else 'the prompt'} has {len(images[-1])} input images, and "
                f"{profile['family']} takes {count}: give them with --image, or in a column named image",
                "image",
            )
    return images


def _progress(done: int, total: int) -> None:
    print(f"{done} of {total} images", end="\r" if sys.stderr.isatty() and done < total else "\n", file=sys.stderr)
