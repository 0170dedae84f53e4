"""`ocr`: how nearly the text in an image spells a target."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from rlserve.errors import InvalidRequestError
from rlserve.rewards.inputs import Metadata, to_pil

_TARGET_KEYS = ("text", "target", "ground_truth")


def load(argument: str, device: torch.device | str) -> Ocr:
    return Ocr()


class Ocr:
    """Reads with RapidOCR, always on the CPU."""

    def __init__(self) -> None:
        # ONNX Runtime reports its use to its maker, unless this is set before it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import rapidocr

        weights = Path(rapidocr.__file__).parent / "models"
        settings = {
            # Given no paths, RapidOCR downloads any weights that it finds missing or changed.
            "Det.model_path": str(weights / "PP-OCRv6_det_small.onnx"),
            "Rec.model_path": str(weights / "PP-OCRv6_rec_small.onnx"),
            "Global.use_cls": False,  # upside-down text is not turned round, as in Flow-GRPO
            "Global.log_level": "error",  # it warns of every image without text
            "EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads(),
        }
        self.reader = rapidocr.RapidOCR(params=settings)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float]:
        targets = [target_text(prompt, row) for prompt, row in zip(prompts, metadata, strict=True)]
        readings: list[Any] = [self.reader(picture) for picture in to_pil(images)]
        return [
            spelling_score("".join(read.txts or ()), target) for read, target in zip(readings, targets, strict=True)
        ]


def target_text(prompt: Any, metadata: dict[str, Any]) -> str:
    """From the metadata, or else the prompt's first part in double quotes."""
    for key in _TARGET_KEYS:
        if (value := metadata.get(key)) in (None, ""):  # an empty cell of a prompt file
            continue
        if type(value) not in (str, int) or not str(value).strip():
            raise InvalidRequestError(f"the metadata's {key!r} must be text, not {value!r:.100}", "metadata")
        return str(value)
    advice = f"give the text to look for in the metadata, as one of {', '.join(_TARGET_KEYS)}"
    if not isinstance(prompt, str):
        raise InvalidRequestError(f"the prompt is token ids, not text: {advice}", "metadata")
    parts = prompt.split('"')
    if len(parts) < 3 or not parts[1].strip():
        raise InvalidRequestError(f"the prompt {prompt[:100]!r} has nothing in double quotes: {advice}", "metadata")
    return parts[1]


def spelling_score(found: str, target: str) -> float:
    """From 0 to 1, as in Flow-GRPO. Case and spaces don't count, nor does other text around a whole target."""
    found = found.replace(" ", "").lower()
    target = target.replace(" ", "").lower()
    if target in found:
        return 1.0
    return max(0.0, 1 - Levenshtein.distance(found, target) / len(target))
