"""A reward that misbehaves when an image's metadata says so. A file counts how often it has, across restarts."""

import os
import signal
import time
from pathlib import Path

import torch


def expected(images, prompts, metadata):
    """It depends on every input, so a misaligned score shows."""
    offsets = [len(prompt) + row.get("offset", 0) for prompt, row in zip(prompts, metadata, strict=True)]
    return images.double().mean(dim=(1, 2, 3)) + 1000 * torch.tensor(offsets)


class Steered:
    def __init__(self):
        self.moves = 0

    def to(self, device):
        self.moves += 1

    def __call__(self, images, prompts, metadata):
        if any("moves" in row for row in metadata):
            return [self.moves] * len(images)
        values = expected(images, prompts, metadata)
        row = next((row for row in metadata if "do" in row), None)
        if row is None:
            return values
        log = Path(row["log"])
        with log.open("a") as file:
            file.write("x")
        if log.stat().st_size > row["times"]:
            return values
        if row["do"] == "raise":
            raise RuntimeError("out of ink")
        if row["do"] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        while row["do"] == "hang" and not log.with_suffix(".go").exists():
            time.sleep(0.02)
        if row["do"] == "decline":
            return [None if "do" in each else value for each, value in zip(metadata, values.tolist(), strict=True)]
        if row["do"] == "lack":
            return row["absent"]
        return values * float("nan") if row["do"] == "nan" else values
