"""What every kind of reward shares: its inputs and results are checked, and its failures name it."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rlserve.errors import InvalidRequestError, RewardError, RewardValueError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Scorer = Callable[["Tensor", list[Any], list[dict[str, Any]]], Any]
"""From images, prompts and metadata to N numbers. One that holds networks also has `to(device)`.

In a list, None or an `Unscored` stands for an image that it declines to score.
"""
_FRAMES = 8  # how many frames of a video a built-in reward scores


class Unscored(NamedTuple):
    reason: str


class Scores(NamedTuple):
    values: Tensor  # [N], which is NaN exactly for the unscored images
    unscored: dict[int, str]  # the reasons, by index


class Reward:
    """Made by `load_reward`. It takes one call at a time."""

    def __init__(self, name: str, scorer: Scorer, built_in: bool) -> None:
        self.name = name  # the spec, without credentials
        self._scorer = scorer
        self._built_in = built_in

    def __call__(
        self,
        images: Tensor,
        prompts: Sequence[Any],
        metadata: Sequence[Mapping[str, Any]] | None = None,
        *,
        allow_unscored: bool = False,
    ) -> Tensor:
        """uint8 images [N, 3, H, W] or videos [N, T, 3, H, W], with N prompts and N dicts, to N finite values.

        Raises `RewardError` if the reward fails, and `InvalidRequestError` for input that no retry can mend.
        With `allow_unscored`, an image that the reward declines gets NaN, and the reason is logged.
        """
        values, unscored = self.scores(images, prompts, metadata)
        for index, reason in unscored.items():
            message = f"the reward {self.name} gave no score for image {index} ({prompts[index]!r:.60}): {reason}"
            if not allow_unscored:
                raise RewardError(message)
            logging.getLogger("rlserve").warning(message)
        return values

    def scores(self, images: Tensor, prompts: Sequence[Any], metadata: Sequence[Mapping[str, Any]] | None) -> Scores:
        """Like a call, but also gives the reason for each declined image. A video is declined if any frame is."""
        import torch

        if self._built_in and isinstance(images, torch.Tensor) and images.ndim == 5 and images.shape[1] > 0:
            count = images.shape[1]
            frames = torch.linspace(0, count - 1, min(count, _FRAMES)).round().int().tolist()
            values, reasons = zip(*(self.scores(images[:, frame], prompts, metadata) for frame in frames), strict=True)
            return Scores(torch.stack(values).mean(dim=0), {i: each[i] for each in reasons for i in each})
        try:
            self._check_inputs(images, prompts, metadata)
            rows = [dict(row) for row in ([{}] * len(images) if metadata is None else metadata)]
            with torch.no_grad():
                result = self._scorer(images, list(prompts), rows) if len(images) else []
        except RewardError as error:
            raise RewardError(f"the reward {self.name} failed: {error}") from error
        except InvalidRequestError as error:
            raise type(error)(f"the reward {self.name} can't score this: {error}", error.param) from error
        except Exception as error:
            # Commands and the service pass on only the message, so it says where the user's code failed.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
            raise RewardError(f"the reward {self.name} failed: {cause}") from error
        unscored = {}
        if isinstance(result, list | tuple):
            result = [Unscored("it returned None") if each is None else each for each in result]
            unscored = {index: each.reason for index, each in enumerate(result) if isinstance(each, Unscored)}
            result = [0.0 if index in unscored else each for index, each in enumerate(result)]
        numbers = self._values(result, len(images))
        numbers[list(unscored)] = torch.nan
        return Scores(numbers, unscored)

    def to(self, device: torch.device | str) -> Reward:
        """Moves the reward's networks, if it has any."""
        if hasattr(self._scorer, "to"):
            self._scorer.to(device)
        return self

    def _check_inputs(self, images: Any, prompts: Any, metadata: Any) -> None:
        import torch

        if not isinstance(images, torch.Tensor):
            raise InvalidRequestError(f"images must be a uint8 tensor, not a {type(images).__name__}", "images")
        # A user's code may take any tensor.
        if self._built_in and (images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3):
            given = f"{images.dtype} {list(images.shape)}"
            raise InvalidRequestError(f"images must be uint8 [N, 3, H, W] or [N, T, 3, H, W], not {given}", "images")
        if isinstance(prompts, str) or len(prompts) != len(images):
            raise InvalidRequestError(f"prompts must be a list with one for each of {len(images)} images", "prompts")
        if metadata is None:
            return
        if len(metadata) != len(images) or not all(isinstance(row, Mapping) for row in metadata):
            raise InvalidRequestError(f"metadata must hold one dict for each of {len(images)} images", "metadata")

    def _values(self, result: Any, count: int) -> Tensor:
        import torch

        expected = f"the reward {self.name} must give one number for each of {count} images"
        # Python's and NumPy's numbers stay double: advantages would magnify the error of rounding them.
        single = isinstance(result, torch.Tensor) and result.is_floating_point() and result.dtype != torch.float64
        try:
            values = torch.as_tensor(result, dtype=torch.float32 if single else torch.float64, device="cpu").detach()
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise RewardValueError(f"{expected}, not a {type(result).__name__}", "reward") from None
        if values.shape not in ((count,), (count, 1)):
            raise RewardValueError(f"{expected}, not the shape {list(values.shape)}", "reward")
        if not values.isfinite().all():
            raise RewardValueError(f"the reward {self.name} gave NaN or infinity", "reward")
        return values.reshape(-1).clone()  # the scorer may write its next results into the same buffer
