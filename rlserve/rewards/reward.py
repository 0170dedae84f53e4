"""What every kind of reward shares: its inputs and results are checked, and its failures name it."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rlserve.errors import InvalidRequestError, RewardError, RewardValueError
from rlserve.user_code import failure

if TYPE_CHECKING:
    import torch
    from PIL import Image
    from torch import Tensor

Scorer = Callable[..., Any]
"""From images, prompts and metadata to N numbers, or to `{KEY: N numbers}` with the score under the key `reward`.

In a list, None or an `Unscored` stands for an image that it declines to score. A scorer may also have:
- `to(device)`, if it holds networks;
- `reads_input_images = True`, to get the keyword `input_images`: for each image, the PIL images that it was made from;
- `reads_videos = True`, to get whole videos. Otherwise a video's score is the mean over some of its frames.
"""
InputImages = Sequence[Sequence["Image.Image"]]
_FRAMES = 8  # how many frames of a video a built-in reward scores
OUTPUT_KEY = re.compile(r"[\w./-]{1,64}")  # of a named output


class Unscored(NamedTuple):
    reason: str


class Scores(NamedTuple):
    values: Tensor  # [N], which is NaN exactly for the unscored images
    unscored: dict[int, str]  # the reasons, by index
    outputs: dict[str, Tensor]  # the reward's other named outputs, each [N], with NaN where an image has none


class Reward:
    """Made by `load_reward`. It takes one call at a time."""

    def __init__(self, name: str, scorer: Scorer, built_in: bool) -> None:
        self.name = name  # the spec, without credentials
        self._scorer = scorer
        self._built_in = built_in
        self.reads_input_images: bool = getattr(scorer, "reads_input_images", False)

    def __call__(
        self,
        images: Tensor,
        prompts: Sequence[Any],
        metadata: Sequence[Mapping[str, Any]] | None = None,
        *,
        input_images: InputImages | None = None,
        allow_unscored: bool = False,
    ) -> Tensor:
        """uint8 images [N, 3, H, W] or videos [N, T, 3, H, W], with N prompts and N dicts, to N finite values.

        Raises `RewardError` if the reward fails, and `InvalidRequestError` for input that no retry can mend.
        With `allow_unscored`, an image that the reward declines gets NaN, and the reason is logged.
        """
        return self.outputs("reward", images, prompts, metadata, input_images, allow_unscored)["reward"]

    def outputs(
        self,
        name: str,
        images: Tensor,
        prompts: Sequence[Any],
        metadata: Sequence[Mapping[str, Any]] | None = None,
        input_images: InputImages | None = None,
        allow_unscored: bool = False,
    ) -> dict[str, Tensor]:
        """Like a call, but gives the scores under `name`, and each named output under `name/KEY`."""
        values, unscored, outputs = self.scores(images, prompts, metadata, input_images)
        for index, reason in unscored.items():
            message = f"the reward {self.name} gave no score for image {index} ({prompts[index]!r:.60}): {reason}"
            if not allow_unscored:
                raise RewardError(message)
            logging.getLogger("rlserve").warning(message)
        # As in the service, an unscored image has no outputs, and an output that no image has is left out.
        outputs = {key: each.masked_fill(values.isnan(), math.nan) for key, each in outputs.items()}
        return {name: values} | {f"{name}/{key}": each for key, each in outputs.items() if not each.isnan().all()}

    def scores(
        self,
        images: Tensor,
        prompts: Sequence[Any],
        metadata: Sequence[Mapping[str, Any]] | None = None,
        input_images: InputImages | None = None,
    ) -> Scores:
        """Calls the scorer and checks its result. A declined image is no error here."""
        import torch

        is_video = isinstance(images, torch.Tensor) and images.ndim == 5 and images.shape[1] > 0
        if is_video and not getattr(self._scorer, "reads_videos", False):
            count = images.shape[1]
            frames = torch.linspace(0, count - 1, min(count, _FRAMES)).round().int().tolist()
            return _mean([self.scores(images[:, frame], prompts, metadata, input_images) for frame in frames])
        try:
            self._check_inputs(images, prompts, metadata, input_images)
            rows = [dict(row) for row in ([{}] * len(images) if metadata is None else metadata)]
            keywords = {}
            if self.reads_input_images:  # copies, since PIL's `thumbnail` and `paste` change an image in place
                keywords["input_images"] = [[each.copy() for each in own] for own in input_images or [[]] * len(images)]
            with torch.no_grad():
                result = self._scorer(images, list(prompts), rows, **keywords) if len(images) else []
        except RewardError as error:
            raise RewardError(f"the reward {self.name} failed: {error}") from error
        except InvalidRequestError as error:
            raise type(error)(f"the reward {self.name} can't score this: {error}", error.param) from error
        except Exception as error:
            raise RewardError(f"the reward {self.name} failed: {failure(error)}") from error
        named = dict(result) if isinstance(result, Mapping) else {"reward": result}
        if "reward" not in named or not all(isinstance(key, str) and OUTPUT_KEY.fullmatch(key) for key in named):
            expected = "the score under the key 'reward', and other keys of up to 64 letters, digits or _ . - /"
            raise RewardValueError(
                f"the reward {self.name} gave {list(named)!r:.200}: it must give {expected}", "reward"
            )
        values, unscored = self._values(named.pop("reward"), len(images))
        return Scores(values, unscored, {key: self._values(each, len(images), key)[0] for key, each in named.items()})

    def to(self, device: torch.device | str) -> Reward:
        """Moves the reward's networks, if it has any."""
        if hasattr(self._scorer, "to"):
            self._scorer.to(device)
        return self

    def _check_inputs(self, images: Any, prompts: Any, metadata: Any, input_images: Any) -> None:
        import torch

        if not isinstance(images, torch.Tensor):
            raise InvalidRequestError(f"images must be a uint8 tensor, not a {type(images).__name__}", "images")
        # A user's code may take any tensor.
        if self._built_in and (images.dtype != torch.uint8 or images.ndim not in (4, 5) or images.shape[-3] != 3):
            given = f"{images.dtype} {list(images.shape)}"
            raise InvalidRequestError(f"images must be uint8 [N, 3, H, W] or [N, T, 3, H, W], not {given}", "images")
        if isinstance(prompts, str) or len(prompts) != len(images):
            raise InvalidRequestError(f"prompts must be a list with one for each of {len(images)} images", "prompts")
        if input_images is not None and [isinstance(own, list | tuple) for own in input_images] != [True] * len(images):
            raise InvalidRequestError(f"input_images must hold a list for each of {len(images)} images", "input_images")
        if metadata is None:
            return
        if len(metadata) != len(images) or not all(isinstance(row, Mapping) for row in metadata):
            raise InvalidRequestError(f"metadata must hold one dict for each of {len(images)} images", "metadata")

    def _values(self, result: Any, count: int, key: str | None = None) -> tuple[Tensor, dict[int, str]]:
        """The scores, or the output `key`, and why images have none. An output may also say so with NaN."""
        import torch

        name = f"the reward {self.name}" if key is None else f"the output {key!r} of the reward {self.name}"
        expected = f"{name} must give one number for each of {count} images"
        unscored = {}
        if isinstance(result, list | tuple):
            result = [Unscored("it returned None") if each is None else each for each in result]
            unscored = {index: each.reason for index, each in enumerate(result) if isinstance(each, Unscored)}
            result = [0.0 if index in unscored else each for index, each in enumerate(result)]
        # Python's and NumPy's numbers stay double: advantages would magnify the error of rounding them.
        single = isinstance(result, torch.Tensor) and result.is_floating_point() and result.dtype != torch.float64
        try:
            values = torch.as_tensor(result, dtype=torch.float32 if single else torch.float64, device="cpu").detach()
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise RewardValueError(f"{expected}, not a {type(result).__name__}", "reward") from None
        if values.shape not in ((count,), (count, 1)):
            raise RewardValueError(f"{expected}, not the shape {list(values.shape)}", "reward")
        if values.isinf().any() or (key is None and values.isnan().any()):
            raise RewardValueError(f"{name} gave {'NaN or ' if key is None else ''}infinity", "reward")
        values = values.reshape(-1).clone()  # the scorer may write its next results into the same buffer
        values[list(unscored)] = torch.nan
        return values, unscored


def _mean(frames: list[Scores]) -> Scores:
    """The scores of videos, from those of their frames. A video is declined if any frame is."""
    import torch

    values = torch.stack([frame.values for frame in frames]).mean(dim=0)
    keys = [key for key in frames[0].outputs if all(key in frame.outputs for frame in frames)]
    outputs = {key: torch.stack([frame.outputs[key] for frame in frames]).mean(dim=0) for key in keys}
    return Scores(values, {index: why for frame in frames for index, why in frame.unscored.items()}, outputs)
