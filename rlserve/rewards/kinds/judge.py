"""`judge:URL`: a vision-language model behind an OpenAI-style chat endpoint rates each image from 1 to 5."""

from __future__ import annotations

import os
import re
from typing import Any

import torch
from PIL import Image
from pydantic import BaseModel, Field
from torch import Tensor

from rlserve.errors import ConfigError, RewardError
from rlserve.rewards.inputs import Metadata, require_text, to_base64_png, to_pil
from rlserve.rewards.remote import RewardServer
from rlserve.rewards.urls import RewardUrl, parse_judge_url

_KEY_VARIABLE = "RLSERVE_JUDGE_KEY"
_SIZE = (512, 512)  # Flow-GRPO's
_QUESTION = (
    "This image was generated from the caption below. Judge it on two things: whether it shows the caption's objects, "
    "attributes and relations, and whether it is sharp, detailed, well coloured and pleasing. "
    "End your answer with 'Final Score:' and one number from 1 (worst) to 5 (best).\n"
    "Text Caption: [{prompt}]"
)
_SCORE = re.compile(r"Final Score[*\s]*:[*\s]*(-?\d+(?:\.\d+)?)[*\s]*(?:(?:/|out of)\s*(\d+))?")


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model]


class _Message(BaseModel):
    content: str


class _Choice(BaseModel):
    message: _Message


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


def load(argument: str, device: torch.device | str) -> Judge:
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):  # httpx would quote it in its own error
        raise ConfigError(f"{_KEY_VARIABLE} must be one line of ASCII", "reward")
    return Judge(parse_judge_url(argument), key)


class Judge:
    def __init__(self, address: RewardUrl, key: str) -> None:
        self.server = RewardServer(address, key)
        self.root = (address.url.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
        self.model = address.options.get("model")
        self.question = address.options.get("question", _QUESTION)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float]:
        require_text(prompts)
        self.model = self.model or self._only_model()
        bodies = [self._request(picture, prompt) for picture, prompt in zip(to_pil(images), prompts, strict=True)]
        scores = []
        for index, reply in enumerate(self.server.call("POST", f"{self.root}/chat/completions", bodies, _Completion)):
            answer = reply.choices[0].message.content
            if (score := final_score(answer)) is None:
                quoted = self.server.quote(answer)
                raise RewardError(f"the answer for image {index} has no 'Final Score:' from 1 to 5: {quoted!r}")
            scores.append(score / 5)
        return scores

    def _only_model(self) -> str:
        [reply] = self.server.call("GET", f"{self.root}/models", [None], _Models)
        names = [model.id for model in reply.data]
        if len(names) != 1:
            listed = self.server.quote(", ".join(names))
            raise RewardError(f"the server has {len(names)} models ({listed}): end the spec with #model=NAME")
        return names[0]

    def _request(self, picture: Image.Image, prompt: str) -> dict[str, Any]:
        image = f"data:image/png;base64,{to_base64_png(picture.resize(_SIZE))}"
        content = [
            {"type": "image_url", "image_url": {"url": image}},
            {"type": "text", "text": self.question.replace("{prompt}", prompt)},
        ]
        return {"model": self.model, "messages": [{"role": "user", "content": content}], "temperature": 0}


def final_score(answer: str) -> float | None:
    """The last score in the answer, if it is on the scale of 1 to 5. An earlier one may be quoted from the prompt."""
    if not (found := _SCORE.findall(answer)):
        return None
    score, out_of = found[-1]
    return float(score) if 1 <= float(score) <= 5 and out_of in ("", "5") else None
