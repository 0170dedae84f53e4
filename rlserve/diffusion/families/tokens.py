"""Counting a prompt's tokens, and prompts given as token ids.

Ids go through the pipeline's own `encode_prompt`, so they can't drift from text.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from rlserve.diffusion.settings import Prompt
from rlserve.errors import InvalidRequestError


def exceeds(pipeline: Any, prompt: Prompt, limit: int | None) -> bool:
    """Whether a prompt has more tokens than `limit`. The default limit is the tokenizer's own.

    With several tokenizers, the last one decides, since it reads the most tokens. T5's comes after CLIP's.
    """
    present = (getattr(pipeline, f"tokenizer{suffix}", None) for suffix in ("_4", "_3", "_2", ""))
    tokenizer = next((each for each in present if hasattr(each, "model_max_length")), None)
    if tokenizer is None:
        return False
    if isinstance(prompt, str):
        # Qwen-Image's pipelines wrap the text in a template, and drop the template's start before they cut.
        template = getattr(pipeline, "prompt_template_encode", None)
        text = template.format(prompt) if isinstance(template, str) else prompt
        prompt = tokenizer(text, verbose=False).input_ids
    elif isinstance(prompt, dict):
        prompt = prompt["t5"] if limit and "t5" in prompt else max((prompt[k] for k in prompt if k != "t5"), key=len)
    count = len(prompt) - getattr(pipeline, "prompt_template_encode_start_idx", 0)
    return bool(count > (limit or tokenizer.model_max_length))


def in_chat(tokenizer: Any, prompt: Prompt, thinking: bool) -> Prompt:
    """A text inside the tokenizer's chat template. Token ids already include it."""
    if not isinstance(prompt, str):
        return prompt
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)


class GivenIds:
    """A tokenizer that answers any text with the same ids, cut and padded as the real one would."""

    def __init__(self, tokenizer: Any, ids: list[int]) -> None:
        self.tokenizer = tokenizer
        self.ids = ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def __call__(self, text: Any, padding: Any = False, max_length: int | None = None, **_: Any) -> Any:
        from transformers import BatchEncoding  # here, since the ingress imports families and needs no tokenizer

        ids = self.ids
        if max_length is not None and len(ids) > max_length:
            # CLIP and T5 cut a text before they add its end token.
            closed = ids[-1] == self.eos_token_id and self.tokenizer("").input_ids[-1:] == ids[-1:]
            ids = ids[: max_length - 1] + ids[-1:] if closed else ids[:max_length]
        mask = [1] * len(ids)
        if padding == "max_length" and max_length is not None:
            gap = max_length - len(ids)
            left, right = (gap, 0) if self.padding_side == "left" else (0, gap)
            ids = [self.pad_token_id] * left + ids + [self.pad_token_id] * right
            mask = [0] * left + mask + [0] * right
        return BatchEncoding({"input_ids": torch.tensor([ids]), "attention_mask": torch.tensor([mask])})


def with_prompt(pipeline: Any, prompt: Prompt, **encoders: str) -> tuple[Any, str]:
    """A pipeline, and the text for which its `encode_prompt` gives `prompt`'s embeddings.

    `encoders` has the key of each tokenizer's ids, as in `tokenizer_3="t5"`. A key like "clip_2" falls back
    to "clip", and a plain list will do where that leaves one key.
    """
    if isinstance(prompt, str):
        return pipeline, prompt
    present = {name: key for name, key in encoders.items() if getattr(pipeline, name) is not None}
    needed = sorted({key.removesuffix("_2") for key in present.values()})
    given = prompt if isinstance(prompt, Mapping) else {needed[0]: prompt}
    if not set(needed) <= set(given) <= set(encoders.values()):
        got = f"the keys {sorted(prompt)}" if isinstance(prompt, Mapping) else "one list"
        raise InvalidRequestError(f"This model takes token ids as a dict with the keys {needed}, not {got}.", "prompts")
    view = copy.copy(pipeline)
    for name, key in present.items():
        tokenizer = getattr(pipeline, name)
        ids = given[key] if key in given else given[key.removesuffix("_2")]
        check_ids(ids, key, len(tokenizer))
        vars(view)[name] = GivenIds(tokenizer, list(ids))  # setattr would rewrite the pipeline's config
    return view, ""


def check_ids(ids: list[int], key: str, vocabulary: int) -> None:
    if not ids:
        raise InvalidRequestError(f"The token ids for {key} are empty. For an empty prompt, send ''.", "prompts")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InvalidRequestError(f"{token!r} is no token id of {key}, which has 0 to {vocabulary - 1}.", "prompts")
