"""The rewards that ask a vision-language model behind an OpenAI-style chat endpoint: `judge:URL` and `vqa:URL`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, geometric_mean
from typing import Any

import httpx
import torch
from pydantic import AliasPath, BaseModel, Field
from torch import Tensor

from rlserve.errors import RewardError
from rlserve.rewards.kinds import Metadata, require_text, to_base64_png, to_pil
from rlserve.rewards.remote import RewardServer
from rlserve.rewards.reward import Unscored
from rlserve.rewards.rows import vqa_list

_SIZE = (512, 512)  # Flow-GRPO's
_QUESTION = (
    "This image was generated from the caption below. Judge it on two things: whether it shows the caption's objects, "
    "attributes and relations, and whether it is sharp, detailed, well coloured and pleasing. "
    "End your answer with 'Final Score:' and one number from 1 (worst) to 5 (best).\n"
    "Text Caption: [{prompt}]"
)
# GenEval 2's scores depend on these exact words.
_SHOWS = 'Does this image show "{prompt}"? Answer the question with Yes or No.'
_YES_OR_NO = {"yes", "Yes", "no", "No"}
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


class _Token(BaseModel):
    token: str
    logprob: float


class Answer(BaseModel):
    text: str | None = Field(None, validation_alias=AliasPath("message", "content"))
    refusal: str | None = Field(None, validation_alias=AliasPath("message", "refusal"))
    first_tokens: list[_Token] | None = Field(
        None, validation_alias=AliasPath("logprobs", "content", 0, "top_logprobs")
    )
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[Answer] = Field(min_length=1)


class Chat:
    """A chat model that answers questions about pictures."""

    def __init__(self, spec: str, **settings: Any) -> None:
        self.server = RewardServer(spec)
        self.settings = {"temperature": 0} | settings
        self.root = (self.server.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
        self.model = self.server.options.get("model")

    def ask(self, questions: list[tuple[str, str]], read: Callable[[Answer], Any]) -> list[Any]:
        """For each pair of a PNG in base64 and a text, what `read` makes of the answer. A refusal gives `Unscored`."""
        self.model = self.model or self._only_model()
        responses = self.server.send("POST", f"{self.root}/chat/completions", [self._body(*each) for each in questions])
        refused = any(each.status_code == 400 and "temperature" in each.text.lower() for each in responses)
        if refused and "temperature" in self.settings:
            del self.settings["temperature"]  # reasoning models accept only their own
            return self.ask(questions, read)
        return [self._read(response, read) for response in responses]

    def _read(self, response: httpx.Response, read: Callable[[Answer], Any]) -> Any:
        if response.status_code == 400 and _FILTERED.search(response.text):
            return Unscored(f"the judge refused it: {self.server.quote(response.text)}")
        answer = self.server.read(response, _Completion).choices[0]
        if answer.finish_reason == "content_filter" or answer.refusal:
            return Unscored(f"the judge refused it: {self.server.quote(answer.refusal or 'content_filter')}")
        return read(answer)

    def _only_model(self) -> str:
        [response] = self.server.send("GET", f"{self.root}/models", [None])
        reply = self.server.read(response, _Models)
        names = [model.id for model in reply.data]
        if len(names) != 1:
            listed = self.server.quote(", ".join(names))
            raise RewardError(f"the server has {len(names)} models ({listed}): end the spec with #model=NAME")
        return names[0]

    def _body(self, png: str, question: str) -> dict[str, Any]:
        content = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}},
            {"type": "text", "text": question},
        ]
        return {"model": self.model, "messages": [{"role": "user", "content": content}], **self.settings}


class Judge(Chat):
    """The model rates each image from 1 to 5."""

    def __init__(self, url: str, device: torch.device | str) -> None:
        super().__init__(f"judge:{url}")

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float | Unscored]:
        require_text(prompts)
        pngs = [to_base64_png(picture.resize(_SIZE)) for picture in to_pil(images)]
        questions = [self.server.options.get("question", _QUESTION).replace("{prompt}", each) for each in prompts]
        return self.ask(list(zip(pngs, questions, strict=True)), self._score)

    def _score(self, answer: Answer) -> float | Unscored:
        if answer.finish_reason == "length":
            return Unscored("the answer was cut short, with finish_reason length")
        if (score := final_score(text := answer.text or "")) is None:
            return Unscored(f"the answer's content has no 'Final Score:' from 1 to 5: {self.server.quote(text)!r}")
        return score / 5


class Vqa(Chat):
    """GenEval 2's Soft-TIFA: the mean probability of the right answers to a row's questions. Without any, VQAScore."""

    def __init__(self, url: str, device: torch.device | str) -> None:
        # Some servers apply the temperature to log-probs, and 1 leaves the model's own. OpenAI lists at most 20.
        super().__init__(f"vqa:{url}", temperature=1, max_completion_tokens=1, logprobs=True, top_logprobs=20)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float | Unscored]:
        require_text(prompts)
        shows = self.server.options.get("question", _SHOWS)
        rows = [
            [(f"{question} Answer in one word.", right) for question, right in vqa_list(row)]
            or [(shows.replace("{prompt}", prompt), {"yes", "Yes"})]
            for prompt, row in zip(prompts, metadata, strict=True)
        ]
        pngs = map(to_base64_png, to_pil(images))
        questions = [(png, question) for png, row in zip(pngs, rows, strict=True) for question, _ in row]
        answers = iter(self.ask(questions, _probabilities))
        return [self._score([(next(answers), right) for _, right in row]) for row in rows]

    def _score(self, answers: list[tuple[defaultdict[str, float] | Unscored, set[str]]]) -> float | Unscored:
        found = []
        for tokens, right in answers:
            if isinstance(tokens, Unscored):
                return tokens
            # A model that first reasons, or writes **Yes**, would otherwise give every image 0.
            if right <= _YES_OR_NO and sum(tokens[each] for each in _YES_OR_NO) < 0.01:
                return Unscored(f"the answer starts with {next(iter(tokens))!r:.40}, not with yes or no")
            found.append(sum(tokens[each] for each in right))
        if self.server.options.get("mean") == "arithmetic":
            return fmean(found)
        return geometric_mean(found) if all(found) else 0.0


def _probabilities(answer: Answer) -> defaultdict[str, float]:
    """Of the likeliest first tokens, by their text without a leading space."""
    if not answer.first_tokens:
        raise RewardError("the reply has no top_logprobs: use a server and a model that give them")
    tokens: defaultdict[str, float] = defaultdict(float)
    for each in answer.first_tokens:
        tokens[each.token.removeprefix(" ")] += math.exp(each.logprob)
    return tokens


def without_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2].partition("<think>")[0]


def final_score(answer: str) -> float | None:
    """The answer's last score, if all of it is understood and it is from 1 to 5.

    An earlier one may be quoted from the prompt, and one in a model's reasoning is only a draft.
    """
    *before, last = _LABEL.split(without_reasoning(answer))
    line = last.replace("*", "").strip().partition("\n")[0]
    found = _SCORE.fullmatch(" ".join(line.split())) if before else None
    return float(found[1]) if found and 1 <= float(found[1]) <= 5 else None
