"""`ocr`: how nearly the text in an image spells a target."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from rlserve.rewards.kinds import Metadata, to_pil
from rlserve.rewards.rows import target_text


class Ocr:
    """Reads with RapidOCR, always on the CPU."""

    def __init__(self, argument: str, device: torch.device | str) -> None:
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


def spelling_score(found: str, target: str) -> float:
    """From 0 to 1, as in Flow-GRPO. Case and spaces don't count, nor does other text around the exact target."""
    # A target may be typed with no-break spaces, line ends, or accents as characters of their own.
    found, target = ("".join(unicodedata.normalize("NFKC", text).split()).lower() for text in (found, target))
    if target in found:
        return 1.0
    return max(0.0, 1 - Levenshtein.distance(found, target) / len(target))
