"""Makes and scores the images that an evaluation's folder still lacks, each column from one held version.

A reward is either one of the service's, or a spec that is computed on this machine.
"""

import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from rlserve.client.client import Client, Policy
from rlserve.client.connection import wait_for
from rlserve.diffusion.pictures import open_photo
from rlserve.diffusion.settings import fingerprint
from rlserve.errors import ConfigError, ConflictError, GoneError, NotFoundError, RewardError
from rlserve.evaluation.folder import Column, Folder, Output, Record, Task, as_tensor
from rlserve.evaluation.page import Results, render
from rlserve.protocol.messages import NAME, read_label
from rlserve.rewards import check_spec, load_reward
from rlserve.rewards.registry import parse_spec
from rlserve.weights.keys import TWO_DENOISERS

_ALWAYS_LOCAL = "compressibility"  # it is a valid name for a served reward too, but always means the built-in one


class Score(NamedTuple):
    outputs: Callable[..., dict[str, Any]]  # from images, prompts, metadata and input images to tensors by name
    per_group: bool  # whether each call must have all the images of one prompt, and no others


def evaluate(client: Client, folder: Folder, batch_size: int, progress: Callable[[int, int], object]) -> Results:
    scores = {label: _load_score(client, folder.task, name) for name, label in folder.task.labels.items()}
    columns = folder.earlier_columns()
    task = folder.task
    with contextlib.ExitStack() as holds:
        # A path is read even for a finished column, since it may hold other weights by now.
        held = dict(_hold(client, each, holds) for each in task.loras if columns is None or "/" in each)
        if columns is None:
            columns = [Column()] * task.base + list(held)
            folder.begin(columns)
        elif changed := [column.label for column in held if column not in columns]:
            raise ConfigError(f"{changed[0]} holds other weights than {folder.path} began with; choose another --out")
        results = {column: folder.load(column) for column in columns}
        together = task.n if any(score.per_group for score in scores.values()) else 1  # images that are never split
        batch_size = max(batch_size // together, 1) * together
        for column, records in results.items():
            _add_rewards(folder, column, records, scores, together)
        unfinished = [column for column in columns if len(results[column]) < len(task.indices)]
        policies = {column: held.get(column) or _hold_again(client, column, holds) for column in unfinished}

        def report() -> None:
            progress(sum(map(len, results.values())), len(columns) * len(task.indices))

        report()
        try:
            # Row by row, so that an interrupted run already compares something.
            for start in task.indices[::batch_size]:
                for column, policy in policies.items():
                    missing = [i for i in task.indices[start : start + batch_size] if i not in results[column]]
                    for indices in _requests(task, missing):
                        images = _generate(client, folder, policy, indices)
                        for i, image, found in zip(indices, images, _score(task, scores, images, indices), strict=True):
                            results[column][i] = folder.save(column, i, image, found)
                        report()
        finally:
            lines = [json.dumps(each[i]) + "\n" for each in results.values() for i in sorted(each)]
            folder.write("results.jsonl", "".join(lines).encode())
            folder.write("index.html", render(task, results).encode(errors="replace"))
    return results


def is_served(client: Client, reward: str, prompt: str, metadata: dict[str, Any]) -> bool:
    """Whether `reward` names one of the service's rewards. If it doesn't, it must be a spec.

    Listing the names needs the full key, so it scores a blank image. That also finds a row that the reward can't use.
    """
    if reward == _ALWAYS_LOCAL or not re.fullmatch(NAME, reward):
        check_spec(reward)
        return False
    try:
        with contextlib.suppress(RewardError):  # it may fail on a blank image and still score real ones
            if reward not in client.group_rewards:
                blank = Image.new("RGB", (256, 256), "gray")
                inputs = [[blank] * client.profile["min_input_images"]]
                client.reward_outputs(reward, [blank], [prompt], [metadata], inputs)
    except NotFoundError as unknown:
        try:
            check_spec(reward)
        except ConfigError as no_spec:
            raise ConfigError(f"{unknown}. On this machine, {no_spec}", "reward") from None
        return False
    return True


def _load_score(client: Client, task: Task, name: str) -> Score:
    if name in task.served:
        if name in client.group_rewards and task.n < 2:
            raise ConfigError(f"the reward {name} compares a prompt's images, so -n must be at least 2", "n")
        return Score(functools.partial(client.reward_outputs, name), name in client.group_rewards)
    # A spec has no settings that could say whether the user's code or server compares a group's images, so it may.
    per_group = parse_spec(name, Path())[0] in ("custom", "scorer", "flow-factory")
    outputs = functools.partial(load_reward(name, per_group=per_group).outputs, task.labels[name])
    return Score(lambda images, *rows: outputs(as_tensor(images), *rows), per_group)


def _score(task: Task, scores: dict[str, Score], images: list[Output], indices: list[int]) -> list[dict[str, float]]:
    """For each image, its scores by label and its named outputs by LABEL/KEY."""
    read = functools.cache(open_photo)
    prompts, metadata = [task.prompt_of(i) for i in indices], [task.metadata_of(i) for i in indices]
    inputs = [[read(path) for path in task.input_images_of(i)] for i in indices] if scores else []
    found: list[dict[str, float]] = [{} for _ in images]
    for score in scores.values():
        size = task.n if score.per_group else len(images)
        for some in (slice(start, start + size) for start in range(0, len(images), size)):
            for key, values in score.outputs(images[some], prompts[some], metadata[some], inputs[some]).items():
                for own, value in zip(found[some], values.tolist(), strict=True):
                    own.update({} if math.isnan(value) else {key: value})
    return found


def _add_rewards(
    folder: Folder, column: Column, records: dict[int, Record], scores: dict[str, Score], together: int
) -> None:
    """Scores saved images with rewards that were added later, `together` at a time.

    What can't be scored from its files is made again: an incomplete group, and a video, since an MP4 is lossy.
    """
    for start in folder.task.indices[::together]:
        saved = [i for i in range(start, start + together) if i in records]
        lacking = {label: scores[label] for label in scores if any(label not in records[i]["rewards"] for i in saved)}
        if len(saved) < together or (lacking and "video" in records[start]):
            for index in saved:
                del records[index]
        elif lacking:
            images: list[Output] = [folder.reopen(records[index]) for index in saved]
            for index, image, found in zip(saved, images, _score(folder.task, lacking, images, saved), strict=True):
                records[index] = folder.save(column, index, image, records[index]["rewards"] | found)


def _requests(task: Task, indices: list[int]) -> list[list[int]]:
    """Splits images into requests. Each has a negative prompt for all of its images or for none of them.

    For FLUX and Qwen-Image, "" can't stand in for a missing negative prompt. A request also has one size, which may
    follow the input images, so each prompt with images gets its own request.
    """
    if task.input_images:
        return [list(row) for _, row in itertools.groupby(indices, lambda index: index // task.n)]
    without = [i for i in indices if task.negative_prompt_of(i) is None]
    with_one = [i for i in indices if task.negative_prompt_of(i) is not None]
    return [each for each in (without, with_one) if each]


def _generate(client: Client, folder: Folder, policy: Policy | None, indices: list[int]) -> list[Output]:
    task = folder.task
    prompts = [task.prompt_of(i) for i in indices]
    negatives = [task.negative_prompt_of(i) for i in indices]
    options: dict[str, Any] = task.options | {"seeds": [task.seed + i for i in indices]}
    if task.negative_prompts and None not in negatives:
        options["negative_prompt"] = negatives
    if folder.guides_only_with_negatives and (usual := client.profile["defaults"].get("true_cfg_scale")) is not None:
        options["true_cfg_scale"] = 1 if None in negatives else options.get("true_cfg_scale", usual)
    if paths := task.input_images_of(indices[0]):
        options["input_images"] = [[open_photo(path) for path in paths]]
    if "window" not in options:
        return client.generate(prompts if any(prompts) else None, lora=policy, **options)
    batch = client.rollout(prompts if any(prompts) else None, lora=policy, **options)
    checksum = {**batch.rounded_checksums, batch.settings.dtype: batch.base_checksum}.get("bfloat16") or ""
    # Two checksums can be compared if they count equally many weights.
    if any(each != checksum and each.split(":")[0] == checksum.split(":")[0] for each in folder.trained_on):
        raise ConfigError(f"a run was trained on other base weights than those of {client.model}, which is served")
    return batch.pil()


def _hold(client: Client, label: str, holds: contextlib.ExitStack) -> tuple[Column, Policy]:
    if "/" in label:
        policy = holds.enter_context(_publish(client, Path(label)).hold())
        client.remove(policy.name)  # the hold keeps it, and then even a killed command leaves nothing behind
        return Column(label, None, policy.digest), policy
    name, version = read_label(label, "--lora")
    held = contextlib.AsyncExitStack()
    holds.callback(lambda: wait_for(held.aclose()))
    policy = wait_for(client._hold(name, version, held, client._countdown(None)))
    return Column(name, policy.version, policy.digest), policy


def _publish(client: Client, path: Path) -> Policy:
    name = f"generate-{fingerprint(str(path.resolve()))}"
    if not any(path.glob("*/diffusion_pytorch_model*")):
        return client.publish(name, path)
    # A run saves only those of two denoisers that it trains.
    frozen = [each for each in TWO_DENOISERS if client._table.has_second_denoiser and not (path / each).is_dir()]
    return client.publish(name, path, full=True, frozen=frozen)


def _hold_again(client: Client, column: Column, holds: contextlib.ExitStack) -> Policy | None:
    """A resumed run must not finish a column with other weights than it began with."""
    if column.lora is None:
        return None
    with contextlib.suppress(GoneError, NotFoundError, ConflictError):
        if (policy := _hold(client, column.label, holds)[1]).digest == column.digest:
            return policy
    raise GoneError(
        f"this run began with {column.label} (digest {column.digest}), which the service no longer has. "
        "Choose another --out; publishing with keep=K holds older versions"
    )
