"""Makes the images that an evaluation's folder still lacks, each column from one held version."""

import contextlib
import json
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from rlserve.client.client import Client
from rlserve.client.policy import Policy
from rlserve.errors import ConfigError, ConflictError, GoneError, NotFoundError
from rlserve.evaluation.folder import Column, Folder, Record
from rlserve.evaluation.page import render
from rlserve.rewards import Reward, load_reward

Results = dict[Column, dict[int, Record]]
_HOLD_RETRIES = 5  # a trainer may replace the newest version between our look-up and our hold


def evaluate(client: Client, folder: Folder, batch_size: int, progress: Callable[[int, int], object]) -> Results:
    task = folder.task
    reward = load_reward(task.reward) if task.reward else None
    with contextlib.ExitStack() as holds:
        if (columns := folder.earlier_columns()) is None:
            held = [_hold(client, each, holds) for each in task.loras]
            chosen = [Column(policy.name, policy.version, policy.digest) for policy in held]
            columns = list(dict.fromkeys([Column()] * task.base + chosen))
            folder.begin(columns)
        results = {column: folder.load(column) for column in columns}
        unfinished = [column for column in columns if len(results[column]) < len(task.indices)]
        policies = {column: _hold_again(client, column, holds) for column in unfinished}

        def report() -> None:
            progress(sum(map(len, results.values())), len(columns) * len(task.indices))

        report()
        try:
            # Row by row, so that an interrupted run already compares something.
            for start in task.indices[::batch_size]:
                for column, policy in policies.items():
                    if missing := [i for i in task.indices[start : start + batch_size] if i not in results[column]]:
                        prompts = [task.prompt_of(i) for i in missing]
                        seeds = [task.seed + i for i in missing]
                        images = client.generate(
                            prompts if any(prompts) else None, lora=policy, seeds=seeds, **task.options
                        )
                        for i, image, value in zip(missing, images, _rewards(reward, images, prompts), strict=True):
                            results[column][i] = folder.save(column, i, image, value)
                        report()
        finally:
            records = [each[i] for each in results.values() for i in sorted(each)]
            folder.write("results.jsonl", "".join(json.dumps(record) + "\n" for record in records).encode())
            folder.write("index.html", render(task, results).encode(errors="replace"))
    return results


def _hold(client: Client, label: str, holds: contextlib.ExitStack) -> Policy:
    name, at, number = label.partition("@")
    if at and not number.isdecimal():
        raise ConfigError(f"--lora takes NAME or NAME@VERSION, not {label!r}")

    def attempt() -> Policy:
        return holds.enter_context(client.policy(name, version=int(number) if at else None).hold())

    for _ in range(0 if at else _HOLD_RETRIES):
        with contextlib.suppress(GoneError):
            return attempt()
    return attempt()


def _hold_again(client: Client, column: Column, holds: contextlib.ExitStack) -> Policy | None:
    """A resumed run must not finish a column with other weights than it began with."""
    if column.lora is None:
        return None
    with contextlib.suppress(GoneError, NotFoundError, ConflictError):
        if (policy := _hold(client, column.label, holds)).digest == column.digest:
            return policy
    raise GoneError(
        f"this run began with {column.label} (digest {column.digest}), which the service no longer has. "
        "Choose another --out; publishing with keep=K holds older versions"
    )


def _rewards(reward: Reward | None, images: list[Image.Image], prompts: list[str]) -> list[float | None]:
    if reward is None:
        return [None] * len(images)
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)
    return list(reward(pixels, prompts).tolist())
