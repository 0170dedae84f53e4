"""A plain URL: a server that scores a batch, in the JSON of UniRL's reward service."""

from __future__ import annotations

import json
from typing import Any, TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor

from rlserve.errors import InvalidRequestError, RewardError
from rlserve.rewards.inputs import Metadata, require_text, to_base64_png, to_pil
from rlserve.rewards.remote import RewardServer
from rlserve.rewards.urls import RewardUrl, parse_scorer_url

T = TypeVar("T")


class _Scores(BaseModel):
    results: list[dict[str, dict[str, float]]]  # [image][reward][metric]
    errors: list[dict[str, str]] = []  # [image][reward]


def load(argument: str, device: torch.device | str) -> JsonScorer:
    return JsonScorer(parse_scorer_url(argument))


class JsonScorer:
    def __init__(self, address: RewardUrl) -> None:
        self.server = RewardServer(address)
        self.path = address.url.path or "/score"
        self.options = address.options

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> list[float]:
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
        [reply] = self.server.call("POST", self.path, [{"requests": requests}], _Scores)
        for index, errors in enumerate(reply.errors):
            if errors:
                raise RewardError(f"the server could not score image {index}: {self.server.quote(str(errors))}")
        if len(reply.results) != len(images):
            raise RewardError(f"the server gave {len(reply.results)} results for {len(images)} images")
        return [self._choose("metric", self._choose("reward", result)) for result in reply.results]

    def _choose(self, option: str, entries: dict[str, T]) -> T:
        """The entry that the spec names, or else the only one."""
        wanted = self.options.get(option)
        if wanted is not None and wanted in entries:
            return entries[wanted]
        if wanted is None and len(entries) == 1:
            return next(iter(entries.values()))
        names = self.server.quote(", ".join(entries))
        raise RewardError(f"a result has the {option}s [{names}]: the spec's option {option}=NAME must name one")
