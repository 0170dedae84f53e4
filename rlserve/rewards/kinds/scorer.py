"""A plain URL: a server that scores a batch, in the JSON of UniRL's reward service."""

import json
from typing import Any, TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor

from rlserve.errors import InvalidRequestError, RewardError
from rlserve.rewards.kinds import Metadata, require_text, to_base64_png, to_pil
from rlserve.rewards.remote import RewardServer
from rlserve.rewards.reward import Unscored
from rlserve.rewards.urls import parse_scorer_url

T = TypeVar("T")


class _Scores(BaseModel):
    results: list[dict[str, Any]]  # [image][reward][metric]; only the chosen metric must be a number
    errors: list[dict[str, Any] | None] | None = None  # [image][reward]


class JsonScorer:
    def __init__(self, url: str, device: torch.device | str) -> None:
        address = parse_scorer_url(url)
        self.server = RewardServer(address, url)
        self.path = address.url.path or "/score"
        self.options = address.options

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float | Unscored]:
        require_text(prompts)
        try:
            json.dumps(metadata, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"the metadata must be JSON: {error}", "metadata") from None
        required = [self.options["reward"]] if "reward" in self.options else []
        requests = [
            {
                "history": [{"text": prompt, "image_b64": to_base64_png(picture)}],
                "required_rewards": required,
                "metadata": row,
            }
            for picture, prompt, row in zip(to_pil(images), prompts, metadata, strict=True)
        ]
        [scores] = self._score([requests])
        # UniRL's server reports one image's failure for the whole batch, so each failed image is tried alone.
        if failed := [index for index, score in enumerate(scores) if isinstance(score, Unscored)]:
            for index, [score] in zip(failed, self._score([[requests[index]] for index in failed]), strict=True):
                scores[index] = score
        return scores

    def _score(self, batches: list[list[Any]]) -> list[list[float | Unscored]]:
        responses = self.server.send("POST", self.path, [{"requests": batch} for batch in batches])
        scores = []
        for batch, response in zip(batches, responses, strict=True):
            reply = self.server.read(response, _Scores)
            errors = reply.errors or [None] * len(batch)
            for name, entries in (("results", reply.results), ("errors", errors)):
                if len(entries) != len(batch):
                    raise RewardError(f"the server gave {len(entries)} {name} for {len(batch)} images")
            scores.append([self._value(*each) for each in zip(reply.results, errors, strict=True)])
        return scores

    def _value(self, result: dict[str, Any], errors: dict[str, Any] | None) -> float | Unscored:
        wanted = self.options.get("reward")
        if failures := {name: why for name, why in (errors or {}).items() if why and wanted in (None, name)}:
            return Unscored(f"the server could not score it: {self.server.quote(str(failures))}")
        metrics = self._choose("reward", result)
        value = self._choose("metric", metrics) if isinstance(metrics, dict) else metrics
        if value is None:
            return Unscored("the server's score is null")
        if type(value) not in (int, float) or not isinstance(metrics, dict):
            given = self.server.quote(json.dumps(result))
            raise RewardError(f"results[image][reward][metric] must be a number, and one image has {given}")
        return value

    def _choose(self, option: str, entries: dict[str, T]) -> T:
        """The entry that the spec names, or else the only one."""
        wanted = self.options.get(option)
        if wanted is not None and wanted in entries:
            return entries[wanted]
        if wanted is None and len(entries) == 1:
            return next(iter(entries.values()))
        names = self.server.quote(", ".join(entries))
        raise RewardError(f"a result has the {option}s [{names}]: the spec's option {option}=NAME must name one")
