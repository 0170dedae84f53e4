"""`ocr` and `ocr:URL`: how nearly the text in an image spells a target."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from rlserve.rewards.kinds import Metadata, to_base64_png, to_pil
from rlserve.rewards.kinds.judge import Answer, Chat, without_reasoning
from rlserve.rewards.reward import Unscored
from rlserve.rewards.rows import target_text

_QUESTION = "Transcribe the text in this image exactly as it is spelt. Reply with that text alone."


class Ocr:
    """Reads with RapidOCR, always on the CPU. With a URL a chat model reads, as in verl-omni."""

    def __init__(self, url: str, device: torch.device | str) -> None:
        self.reader = Chat(f"ocr:{url}", max_completion_tokens=4096) if url else _load_rapidocr()

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float | Unscored]:
        targets = [target_text(prompt, row) for prompt, row in zip(prompts, metadata, strict=True)]
        pairs = zip(self._read(to_pil(images)), targets, strict=True)
        return [found if isinstance(found, Unscored) else spelling_score(found, target) for found, target in pairs]

    def _read(self, pictures: list[Any]) -> list[str | Unscored]:
        if not isinstance(self.reader, Chat):
            return ["".join(self.reader(picture).txts or ()) for picture in pictures]
        question = self.reader.server.options.get("question", _QUESTION)  # without the prompt, which holds the target
        return self.reader.ask([(to_base64_png(picture), question) for picture in pictures], _transcript)


def _transcript(answer: Answer) -> str | Unscored:
    """Garbled text can make a model repeat itself until it is cut off. Such an image must get its low score."""
    text = without_reasoning(answer.text or "")
    return text if text or answer.finish_reason != "length" else Unscored("the answer was cut short before any text")


def _load_rapidocr() -> Any:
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
    return rapidocr.RapidOCR(params=settings)


def spelling_score(found: str, target: str) -> float:
    """From 0 to 1, as in Flow-GRPO. Case and spaces don't count, nor does other text around the exact target."""
    # A target may be typed with no-break spaces, line ends, or accents as characters of their own.
    found, target = ("".join(unicodedata.normalize("NFKC", text).split()).lower() for text in (found, target))
    if target in found:
        return 1.0
    return max(0.0, 1 - Levenshtein.distance(found, target) / len(target))
