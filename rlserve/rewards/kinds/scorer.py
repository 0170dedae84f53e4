"""Servers that score a batch: a plain URL speaks UniRL's JSON, and `flow-factory:URL` Flow-Factory's."""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from rlserve.errors import InvalidRequestError, RewardError
from rlserve.rewards.kinds import Metadata, require_text, to_base64_png, to_pil
from rlserve.rewards.remote import RewardServer
from rlserve.rewards.reward import OUTPUT_KEY, InputImages, Unscored
from rlserve.videos import FPS, to_mp4

_Result = dict[str, Any]  # one image's score under `reward`, and its other metrics


class _Scores(BaseModel):
    results: list[dict[str, Any]]  # [image][reward][metric]; only the chosen metric must be a number
    errors: list[dict[str, Any] | None] | None = None  # [image][reward]


class _Rewards(BaseModel):
    rewards: list[float | None] = []
    error: Any = None


class UniRlScorer:
    reads_input_images = True

    def __init__(self, url: str, device: torch.device | str, per_group: bool) -> None:
        self.server, self.per_group = RewardServer(url), per_group
        self.options = self.server.options
        self.reads_videos = self.options.get("video") != "frames"

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata, input_images: InputImages) -> _Result:
        require_text(prompts)
        try:
            json.dumps(metadata, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"the metadata must be JSON: {error}", "metadata") from None
        requests = [self._request(*each) for each in zip(images, prompts, metadata, input_images, strict=True)]
        [results] = self._score([requests])
        # UniRL's server reports one image's failure for the whole batch, so each failed image is tried alone.
        failed = [index for index, result in enumerate(results) if isinstance(result["reward"], Unscored)]
        if failed and not self.per_group:
            for index, [result] in zip(failed, self._score([[requests[index]] for index in failed]), strict=True):
                results[index] = result
        return {key: [each.get(key) for each in results] for key in sorted(set().union(*results))}

    def _request(self, sample: Tensor, prompt: str, row: dict[str, Any], sources: Sequence[Any]) -> dict[str, Any]:
        # UniRL's EditReward takes the second turn for the edit, so there is room for only one source.
        media = [{"image_b64": to_base64_png(source)} for source in sources[:1]]
        if sample.ndim == 4:
            media.append({"video_b64": base64.b64encode(to_mp4(sample, float(self.options.get("fps", FPS)))).decode()})
        else:
            media.append({"image_b64": to_base64_png(*to_pil(sample[None]))})
        required = [self.options["reward"]] if "reward" in self.options else []
        return {"history": [{"text": prompt, **each} for each in media], "required_rewards": required, "metadata": row}

    def _score(self, batches: list[list[Any]]) -> list[list[_Result]]:
        responses = self.server.send("POST", self.server.path or "/score", [{"requests": batch} for batch in batches])
        scores = []
        for batch, response in zip(batches, responses, strict=True):
            reply = self.server.read(response, _Scores)
            errors = reply.errors or [None] * len(batch)
            for name, entries in (("results", reply.results), ("errors", errors)):
                if len(entries) != len(batch):
                    raise RewardError(f"the server gave {len(entries)} {name} for {len(batch)} images")
            scores.append([self._value(*each) for each in zip(reply.results, errors, strict=True)])
        return scores

    def _value(self, result: dict[str, Any], errors: dict[str, Any] | None) -> _Result:
        wanted = self.options.get("reward")
        if failures := {name: why for name, why in (errors or {}).items() if why and wanted in (None, name)}:
            return {"reward": Unscored(f"the server could not score it: {self.server.quote(str(failures))}")}
        metrics = result[self._choose("reward", result)]
        value = metrics.pop(self._choose("metric", metrics)) if isinstance(metrics, dict) else metrics
        if value is None:
            return {"reward": Unscored("the server's score is null")}
        if type(value) not in (int, float) or not isinstance(metrics, dict):
            given = self.server.quote(json.dumps(value))
            raise RewardError(f"results[image][reward][metric] must be a number, and one image has {given}")
        others = {key: each for key, each in metrics.items() if type(each) in (int, float) and math.isfinite(each)}
        return {key: each for key, each in others.items() if OUTPUT_KEY.fullmatch(key)} | {"reward": value}

    def _choose(self, option: str, entries: dict[str, Any]) -> str:
        """The key that the spec names, or else the only one."""
        wanted = self.options.get(option, next(iter(entries)) if len(entries) == 1 else "")
        if wanted not in entries:
            names = self.server.quote(", ".join(entries))
            raise RewardError(f"a result has the {option}s [{names}]: the spec's option {option}=NAME must name one")
        return wanted


class FlowFactoryScorer:
    reads_input_images = reads_videos = True

    def __init__(self, url: str, device: torch.device | str) -> None:
        self.server = RewardServer(f"flow-factory:{url}")

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata, input_images: InputImages) -> Any:
        require_text(prompts)
        body = {
            "prompt": prompts,
            "image": [*map(to_base64_png, to_pil(images))] if images.ndim == 4 else None,
            "video": [[*map(to_base64_png, to_pil(video))] for video in images] if images.ndim == 5 else None,
            "condition_images": [[*map(to_base64_png, own)] for own in input_images] if any(input_images) else None,
            "condition_videos": None,
        }
        [response] = self.server.send("POST", self.server.path.rstrip("/") or "/compute", [body])
        if (reply := self.server.read(response, _Rewards)).error:
            raise RewardError(f"the server says: {self.server.quote(str(reply.error))}")
        if len(reply.rewards) != len(images):
            raise RewardError(f"the server gave {len(reply.rewards)} rewards for {len(images)} images")
        return reply.rewards
