"""Makes and scores the images that an evaluation's folder still lacks, each column from one held version.

A reward is either one of the service's, or a spec that is computed on this machine.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from rlserve.client.client import Client, Policy
from rlserve.diffusion.pictures import open_photo
from rlserve.diffusion.settings import fingerprint
from rlserve.errors import ConfigError, ConflictError, GoneError, NotFoundError, RewardError
from rlserve.evaluation.folder import Column, Folder, Output, Record, Task, as_tensor
from rlserve.evaluation.page import Results, render
from rlserve.protocol.messages import NAME, read_label
from rlserve.rewards import check_spec, load_reward
from rlserve.weights.keys import TWO_DENOISERS

_HOLD_RETRIES = 5  # a trainer may replace the newest version between our look-up and our hold
Score = Callable[[list[Output], list[str], list[dict[str, Any]]], Any]  # gives a tensor
_ALWAYS_LOCAL = "compressibility"  # it is a valid name for a served reward too, but always means the built-in one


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
        for column, records in results.items():
            _add_rewards(folder, column, records, scores)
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
            client.reward(reward, [Image.new("RGB", (256, 256), "gray")], [prompt], [metadata])
    except NotFoundError as unknown:
        try:
            check_spec(reward)
        except ConfigError as no_spec:
            raise ConfigError(f"{unknown}. On this machine, {no_spec}", "reward") from None
        return False
    return True


def _load_score(client: Client, task: Task, name: str) -> Score:
    if name in task.served:
        return functools.partial(client.reward, name)
    reward = load_reward(name)
    return lambda images, prompts, metadata: reward(as_tensor(images), prompts, metadata)


def _score(task: Task, scores: dict[str, Score], images: list[Output], indices: list[int]) -> list[dict[str, float]]:
    prompts, metadata = [task.prompt_of(i) for i in indices], [task.metadata_of(i) for i in indices]
    values = {label: score(images, prompts, metadata).tolist() for label, score in scores.items()}
    return [{label: each[place] for label, each in values.items()} for place in range(len(images))]


def _add_rewards(folder: Folder, column: Column, records: dict[int, Record], scores: dict[str, Score]) -> None:
    """Scores saved images with rewards that were added later. A video is made again, since an MP4 is lossy."""
    for index, record in list(records.items()):
        lacking = {label: score for label, score in scores.items() if label not in record["rewards"]}
        if lacking and "video" in record:
            del records[index]
        elif lacking:
            [found] = _score(folder.task, lacking, [image := folder.reopen(record)], [index])
            records[index] = folder.save(column, index, image, record["rewards"] | found)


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

    def attempt() -> tuple[Column, Policy]:
        policy = holds.enter_context(client.policy(name, version=version).hold())
        return Column(name, policy.version, policy.digest), policy

    for _ in range(_HOLD_RETRIES if version is None else 0):
        with contextlib.suppress(GoneError):
            return attempt()
    return attempt()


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
