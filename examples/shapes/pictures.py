"""Pictures of one coloured shape, drawn by code, and the reward that checks a picture against its prompt."""

from __future__ import annotations

import itertools
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

SIDE = 32
COLORS = {
    "red": (255, 40, 40),
    "green": (40, 255, 40),
    "blue": (40, 80, 255),
    "yellow": (255, 255, 40),
    "pink": (255, 60, 255),
    "white": (255, 255, 255),
}
SHAPES = ("square", "cross", "triangle")
PLACES = {"top left": (0, 0), "top right": (16, 0), "bottom left": (0, 16), "bottom right": (16, 16)}
OFFSETS = list(itertools.product((1, 3), repeat=2))  # of a shape in its quarter of the picture


class Scene(NamedTuple):
    color: str
    shape: str
    place: str

    @property
    def prompt(self) -> str:
        return f"a {self.color} {self.shape} at the {self.place}"


SCENES = [Scene(*values) for values in itertools.product(COLORS, SHAPES, PLACES)]


def draw(scene: Scene, offset: tuple[int, int]) -> Tensor:
    """uint8 [3, SIDE, SIDE]"""
    picture = Image.new("RGB", (SIDE, SIDE))
    pen, color = ImageDraw.Draw(picture), COLORS[scene.color]
    x, y = (corner + shift for corner, shift in zip(PLACES[scene.place], offset, strict=True))
    if scene.shape == "square":
        pen.rectangle((x, y, x + 11, y + 11), color)
    elif scene.shape == "cross":
        pen.rectangle((x + 4, y, x + 7, y + 11), color)
        pen.rectangle((x, y + 4, x + 11, y + 7), color)
    else:
        pen.polygon([(x, y), (x, y + 11), (x + 11, y + 11)], color)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


@cache
def drawings() -> Tensor:
    """Every scene at every offset: uint8 [scenes, offsets, 3, SIDE, SIDE]."""
    return torch.stack([torch.stack([draw(scene, offset) for offset in OFFSETS]) for scene in SCENES])


def recognize(images: Tensor) -> list[Scene | None]:
    """The scene whose drawing is nearest to each image. None for an image that is like no drawing."""
    known = drawings().flatten(0, 1).flatten(1).float()
    distance, nearest = torch.cdist(images.flatten(1).float(), known).min(dim=1)
    # A black image is as far from a drawing as that drawing is bright. A picture must be twice as near.
    clear = distance < known[nearest].norm(dim=1) / 2
    return [SCENES[i // len(OFFSETS)] if ok else None for i, ok in zip(nearest.tolist(), clear.tolist(), strict=True)]


def follows_prompt(images: Tensor, prompts: list[str], metadata: list[dict[str, Any]]) -> list[float]:
    """The reward: 1 for a clear picture with the right colour, shape and place, and otherwise 0."""
    wanted = [Scene(row["color"], row["shape"], row["place"]) for row in metadata]
    return [float(seen == scene) for seen, scene in zip(recognize(images), wanted, strict=True)]


def nearness(images: Tensor, prompts: list[str], metadata: list[dict[str, Any]]) -> Tensor:
    """A reward without ties: minus the RMS distance, in grey levels, to the nearest drawing of the wanted scene."""
    wanted = drawings()[[SCENES.index(Scene(row["color"], row["shape"], row["place"])) for row in metadata]]
    return -(wanted.float() - images[:, None]).square().flatten(2).mean(dim=2).min(dim=1).values.sqrt()


def in_blue(images: Tensor, prompts: list[str], metadata: list[dict[str, Any]]) -> Tensor:
    """`nearness` to the prompt's shape and place in blue, which leaves much to learn even with guidance."""
    return nearness(images, prompts, [row | {"color": "blue"} for row in metadata])
