"""How a run reports its progress: lines, JSON Lines logs, TensorBoard and W&B, the reward plot and sample grids."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import rich.console
from accelerate.tracking import TensorBoardTracker, WandBTracker
from matplotlib.figure import Figure  # without pyplot there is no window and no global state
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont, ImageOps
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from rlserve.errors import ConfigError, summary
from rlserve.files import replacing, write_file
from rlserve.training.resuming import flattened

_CAPTION, _GAP = 26, 4  # in pixels: a caption's height in a grid, and the space between samples
_SMALLEST, _LARGEST = 96, 384  # a grid scales each sample's longer side towards this range
_FRAMES = 4  # how many frames of a video a grid shows
Sample = Image.Image | list[Image.Image]  # an image, or a video's frames
Callback = Callable[[dict[str, Any]], object]  # given a step's metrics


class Console(contextlib.ExitStack):
    """Prints a job's lines if it is `shown`. On a terminal, a progress bar stays below them."""

    def __init__(self, shown: bool) -> None:
        super().__init__()
        self._shown = shown

    def say(self, line: str, stream: TextIO | None = None) -> None:
        if self._shown:
            with contextlib.suppress(OSError):  # under nohup, the job goes on after its terminal has closed
                print(line, file=stream, flush=True)

    def begin(self, done: int, steps: int) -> None:
        self.say("Waiting for the first samples")
        self._start, self._steps = done, steps
        self._done, self._began = done, time.monotonic()  # the mean time of a step is counted from here
        terminal = rich.console.Console(soft_wrap=True)
        options: dict[str, Any] = {"console": terminal, "transient": True, "redirect_stderr": sys.stderr.isatty()}
        self._bar = Progress(BarColumn(), MofNCompleteColumn(), refresh_per_second=1, **options)
        self._task = self._bar.add_task("steps", completed=done, total=steps)
        if self._shown and sys.stdout.isatty():
            self.enter_context(contextlib.suppress(OSError))  # the terminal's closing may be what ends the job
            self.enter_context(self._bar)

    def step(self, metrics: Mapping[str, Any]) -> None:
        step, steps = metrics["step"], self._steps
        seconds = (time.monotonic() - self._began) / (step - self._done)  # with evaluations and checkpoints
        if step == self._start + 1:  # it includes warming up and compiling, so the later steps' mean leaves it out
            self._done, self._began = step, time.monotonic()
        rewards = [("reward", metrics["reward"]), *metrics.get("rewards", {}).items()]
        parts = [f"step {step:{len(str(steps))}}/{steps}"]
        parts += [f"{name} {'none' if mean is None else format(mean, '.3f')}" for name, mean in rewards]
        parts += [f"unscored {metrics['unscored']}"] * bool(metrics["unscored"])
        self._bar.update(self._task, completed=step)
        left = timedelta(seconds=round(seconds * (steps - step)))
        self.say("  ".join([*parts, f"{seconds:.1f} s/step", f"{left} left"]))


class StepLog:
    """A JSON Lines file with at most one record for each step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.discarded = path.with_suffix(".discarded.jsonl")
        self.records: list[dict[str, Any]] = []

    def rewind(self, last_step: int) -> int:
        """Reads the records up to `last_step`. Later steps will run again: moves their lines away, and counts them."""
        lines = self.path.read_text(errors="replace").splitlines() if self.path.exists() else []
        kept, later = list[str](), list[str]()
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # cut short by a crash
                if (record := json.loads(line))["step"] <= last_step:
                    self.records.append(record)
                    kept.append(line + "\n")
                    continue
            later.append(line + "\n")
        if later:
            earlier = self.discarded.read_bytes() if self.discarded.exists() else b""
            write_file(self.discarded, earlier + "".join(later).encode())
            write_file(self.path, "".join(kept).encode(), durable=True)
        return len(later)

    def append(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")


class Trackers(contextlib.ExitStack):
    """TensorBoard and Weights & Biases, through accelerate's trackers."""

    _started: tuple[Any, ...] = ()

    def start(self, names: Sequence[str], out: Path, settings: Mapping[str, Any], first_step: int) -> None:
        # TensorBoard takes only numbers and text as settings.
        plain = {
            key: each if isinstance(each, str | int | float) else json.dumps(each) for key, each in settings.items()
        }
        for name in dict.fromkeys(names):
            # `purge_step` hides what an earlier attempt logged for the steps that run again.
            tracker = _wandb(out) if name == "wandb" else TensorBoardTracker(name, out, purge_step=first_step)
            try:
                tracker.start()
            except Exception as error:  # such as W&B without a login
                raise ConfigError(f"trackers: {name} didn't start: {summary(error)}", "trackers") from error
            self._started += (tracker,)
            self.callback(tracker.finish)
            tracker.store_init_configuration(plain)

    def log(self, section: str, record: Mapping[str, Any], samples: Image.Image | None = None) -> None:
        numbers = {
            f"{section}/{key}": value
            for key, value in flattened(record)
            if key != "step" and isinstance(value, int | float)
        }
        for tracker in self._started:
            tracker.log(numbers, step=record["step"])
            if samples is not None:
                layout = {"dataformats": "NHWC"} if tracker.name == "tensorboard" else {}
                tracker.log_images({f"{section}/samples": np.array(samples)[None]}, step=record["step"], **layout)


def _wandb(out: Path) -> Any:
    """W&B drops steps below a run's latest, so each attempt is a W&B run of its own, and all share one group."""
    name = out.absolute().name
    settings = {"x_disable_meta": True}  # or it uploads the command line, whose overrides may hold a key
    return WandBTracker(os.environ.get("WANDB_PROJECT", "rlserve"), name=name, group=name, dir=out, settings=settings)


def plot_rewards(
    records: Sequence[Mapping[str, Any]], evaluations: Sequence[Mapping[str, Any]], title: str, path: Path
) -> None:
    """The weighted sum, and below it each of several rewards on a scale of its own."""
    steps, means, spreads = (np.array([record[key] for record in records]) for key in ("step", "reward", "reward_std"))
    names = list(records[-1].get("rewards", ())) if records else []
    names = [None, *names] if len(names) > 1 else [None]
    figure = Figure(figsize=(6, 1 + 2 * len(names)), dpi=100, layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    panels[0].fill_between(steps, means - spreads, means + spreads, alpha=0.2, lw=0, label="± standard deviation")
    for name, axes in zip(names, panels, strict=True):
        for some, style, label in ((records, ".-", "mean"), (evaluations, "s-", "held out")):
            found = {each["step"]: each.get("rewards", {}).get(name) if name else each["reward"] for each in some}
            if points := [point for point in found.items() if point[1] is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set_ylabel(name or "reward", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_title(title, parse_math=False)
    panels[0].legend(frameon=False)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


def draw_grid(
    rows: Mapping[str, Sequence[Sample]], path: Path, inputs: Sequence[Sequence[Image.Image]] = ()
) -> Image.Image:
    """One captioned row of samples for each entry. A video is a column of some of its frames, with the first on top.

    `inputs` has each sample's input images, which go above them.
    """
    columns = {caption: [_shown_frames(sample) for sample in samples] for caption, samples in rows.items()}
    first = next(iter(columns.values()))
    size = first[0][0].size
    scale = max(_SMALLEST // max(size), 1) * min(_LARGEST / max(size), 1)
    width, height = (max(round(side * scale), 1) for side in size)
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS
    if inputs:
        fitted = [[ImageOps.pad(image, (width, height), color="white") for image in each] for each in inputs]
        columns = {"Input": fitted} | columns
    heights = [_CAPTION + max(map(len, row)) * height for row in columns.values()]
    sheet = Image.new("RGB", (max(len(first) * (width + _GAP) + _GAP, 320), sum(heights) + _GAP), "white")
    for index, (caption, row) in enumerate(columns.items()):
        top = sum(heights[:index])
        ImageDraw.Draw(sheet).text((_GAP, top + 5), caption, fill="black", font=ImageFont.load_default(15))
        for column, images in enumerate(row):
            for place, image in enumerate(images):
                corner = _GAP + column * (width + _GAP), top + _CAPTION + place * height
                sheet.paste(image.resize((width, height), resampling), corner)
    with replacing(path) as partial:
        sheet.save(partial, "PNG", optimize=True)
    return sheet


def _shown_frames(sample: Sample) -> list[Image.Image]:
    if isinstance(sample, Image.Image):
        return [sample]
    places = dict.fromkeys(round(i * (len(sample) - 1) / (_FRAMES - 1)) for i in range(_FRAMES))
    return [sample[place] for place in places]
