"""The reward plot and the before/after grid."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure  # without pyplot there is no window and no global state
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont, ImageOps

from rlserve.files import replacing

_CAPTION, _GAP = 26, 4
_SMALLEST, _LARGEST = 96, 384
_FRAMES = 4  # shown of a video

Sample = Image.Image | list[Image.Image]  # an image, or a video's frames


def plot_rewards(
    records: Sequence[Mapping[str, Any]], evaluations: Sequence[Mapping[str, Any]], title: str, path: Path
) -> None:
    steps, means, spreads = ([record[key] for record in records] for key in ("step", "reward", "reward_std"))
    figure = Figure(figsize=(6, 3), dpi=100, layout="constrained")
    axes = figure.subplots()
    low, high = ([mean + sign * spread for mean, spread in zip(means, spreads, strict=True)] for sign in (-1, 1))
    axes.fill_between(steps, low, high, alpha=0.2, linewidth=0, label="± standard deviation")
    axes.plot(steps, means, marker="o" if len(steps) <= 50 else None, markersize=4, label="mean")
    if evaluations:
        axes.plot(*([record[key] for record in evaluations] for key in ("step", "reward")), "s-", label="held out")
    axes.set(xlabel="step", ylabel="reward", title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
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
