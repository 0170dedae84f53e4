"""`judge:URL`: a vision-language model behind an OpenAI-style chat endpoint rates each image from 1 to 5."""

import re
from typing import Any

import httpx
import torch
from PIL import Image
from pydantic import BaseModel, Field
from torch import Tensor

from rlserve.errors import RewardError
from rlserve.rewards.kinds import Metadata, require_text, to_base64_png, to_pil
from rlserve.rewards.remote import RewardServer
from rlserve.rewards.reward import Unscored
from rlserve.rewards.urls import parse_judge_url

_SIZE = (512, 512)  # Flow-GRPO's
_QUESTION = (
    "This image was generated from the caption below. Judge it on two things: whether it shows the caption's objects, "
    "attributes and relations, and whether it is sharp, detailed, well coloured and pleasing. "
    "End your answer with 'Final Score:' and one number from 1 (worst) to 5 (best).\n"
    "Text Caption: [{prompt}]"
)
_LABEL = re.compile(r"(?:Final [Ss]core|FINAL SCORE)[*\s]*:")
_SCORE = re.compile(
    r"(\d+(?:\.\d+)?)"
    r"(?: ?\(?(?:/|out of) ?5(?:\.0)?\)?)?(?: stars| points)?"
    r"""(?:[.!'"`)\]]*|</\w+>|[.!] [A-Z].*|(?: \(| [-—] )(?!.*\b(?:out of|or|half|scale)\b)[A-Za-z]\D*)"""  # a remark
)
_FILTERED = re.compile("content.?(policy|filter|management)|moderation|safety system|data.?inspection", re.IGNORECASE)


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model]


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class Judge:
    def __init__(self, url: str, device: torch.device | str) -> None:
        address = parse_judge_url(url)
        self.server = RewardServer(address, f"judge:{url}")
        self.sampling = {"temperature": 0}
        self.root = (address.url.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
        self.model = address.options.get("model")
        self.question = address.options.get("question", _QUESTION)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float | Unscored]:
        require_text(prompts)
        self.model = self.model or self._only_model()
        bodies = [self._request(picture, prompt) for picture, prompt in zip(to_pil(images), prompts, strict=True)]
        responses = self.server.send("POST", f"{self.root}/chat/completions", bodies)
        if self.sampling and any(each.status_code == 400 and "temperature" in each.text.lower() for each in responses):
            self.sampling = {}  # reasoning models accept only their own temperature
            return self(images, prompts, metadata)
        return [self._score(response) for response in responses]

    def _score(self, response: httpx.Response) -> float | Unscored:
        if response.status_code == 400 and _FILTERED.search(response.text):
            return Unscored(f"the judge refused it: {self.server.quote(response.text)}")
        choice = self.server.read(response, _Completion).choices[0]
        if choice.finish_reason in ("length", "content_filter"):
            return Unscored(f"the answer was cut short, with finish_reason {choice.finish_reason}")
        if (score := final_score(choice.message.content or "")) is None:
            answer = self.server.quote(choice.message.content or choice.message.refusal or "")
            return Unscored(f"the answer's content has no 'Final Score:' from 1 to 5: {answer!r}")
        return score / 5

    def _only_model(self) -> str:
        [response] = self.server.send("GET", f"{self.root}/models", [None])
        reply = self.server.read(response, _Models)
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
        return {"model": self.model, "messages": [{"role": "user", "content": content}], **self.sampling}


def final_score(answer: str) -> float | None:
    """The answer's last score, if all of it is understood and it is from 1 to 5.

    An earlier one may be quoted from the prompt, and one in a model's reasoning is only a draft.
    """
    *before, last = _LABEL.split(answer.rpartition("</think>")[2].partition("<think>")[0])
    line = last.replace("*", "").strip().partition("\n")[0]
    found = _SCORE.fullmatch(" ".join(line.split())) if before else None
    return float(found[1]) if found and 1 <= float(found[1]) <= 5 else None
