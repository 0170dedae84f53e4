"""The reward plot and the before/after grid."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure  # without pyplot there is no window and no global state
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from rlserve.files import replacing

_CAPTION, _GAP = 26, 4
_SMALLEST, _LARGEST = 96, 384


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


def draw_grid(rows: Mapping[str, Sequence[Image.Image]], path: Path) -> Image.Image:
    """One captioned row of images for each entry."""
    first = next(iter(rows.values()))
    scale = max(_SMALLEST // max(first[0].size), 1) * min(_LARGEST / max(first[0].size), 1)
    width, height = (max(round(side * scale), 1) for side in first[0].size)
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.LANCZOS
    size = max(len(first) * (width + _GAP) + _GAP, 320), len(rows) * (_CAPTION + height) + _GAP
    sheet = Image.new("RGB", size, "white")
    for row, (caption, images) in enumerate(rows.items()):
        top = row * (_CAPTION + height)
        ImageDraw.Draw(sheet).text((_GAP, top + 5), caption, fill="black", font=ImageFont.load_default(15))
        for column, image in enumerate(images):
            sheet.paste(image.resize((width, height), resampling), (_GAP + column * (width + _GAP), top + _CAPTION))
    with replacing(path) as partial:
        sheet.save(partial, "PNG", optimize=True)
    return sheet
