"""What rewards need from a prompt file's rows. A job checks it at its start, before it loads any model."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import Json, TypeAdapter, ValidationError

from rlserve.errors import ConfigError, InvalidRequestError, RewardError
from rlserve.prompts import column_name

_TARGET_KEYS = ("text", "target", "ground_truth", "reward_model_ground_truth")  # the last is verl's
_QUOTE = re.compile('["“”„]')
_PAIRS: TypeAdapter[Any] = TypeAdapter(list[tuple[str, str | int]] | Json[list[tuple[str, str | int]]])
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# The spellings of each answer that `vqa` can look for. It reads one token, and a longer answer may take several.
_ANSWERS = [{"yes", "Yes"}, {"no", "No"}, *({word, word.capitalize(), str(i)} for i, word in enumerate(_COUNTS))]


def check_rows(
    spec: str,
    prompts: Sequence[Any],
    metadata: Sequence[Mapping[str, Any]],
    score: Callable[[Any, list[Any], list[Any]], object] | None = None,
) -> None:
    """Refuses a row that the reward can never score. `score` is the reward itself, once it can be called.

    Only a call shows which keys a user's code reads. So if rows differ in their columns, each set of columns is tried
    on one blank image. Rows that are all alike need no trial, since they would fail in the first step.
    """
    rows = list(zip(prompts, metadata, strict=True))
    by_columns = {frozenset(key for key in row if row[key] not in (None, "")): (prompt, row) for prompt, row in rows}
    try:
        for prompt, row in rows:
            if re.match("ocr($|:.*://)", spec):
                target_text(prompt, row)
            elif re.match("vqa:.*://", spec):
                vqa_list(row)
        if score is not None and len(by_columns) > 1 and "://" not in spec:
            import torch

            for prompt, row in by_columns.values():
                with contextlib.suppress(RewardError):  # it may fail on a blank image and still score real ones
                    score(torch.full((1, 3, 256, 256), 128, dtype=torch.uint8), [prompt], [dict(row)])
    except InvalidRequestError as error:
        raise ConfigError(f"prompts: the row {prompt!r:.100} can't be scored: {error}", "prompts") from None


def vqa_list(metadata: Mapping[str, Any]) -> list[tuple[str, set[str]]]:
    """The questions in a row of GenEval 2's data, each with the spellings of its right answer."""
    try:
        pairs = _PAIRS.validate_python(metadata.get("vqa_list") or [])
        return [
            (question, next(each for each in _ANSWERS if str(answer).lower() in each)) for question, answer in pairs
        ]
    except (ValidationError, StopIteration):
        expected = "a JSON list of [question, answer], where an answer is yes, no or a count below ten"
        raise InvalidRequestError(
            f"vqa_list must be {expected}, not {metadata['vqa_list']!r:.200}", "metadata"
        ) from None


def target_text(prompt: Any, metadata: Mapping[str, Any]) -> str:
    """The text that `ocr` looks for: from the metadata, or else the prompt's one part in double quotes."""
    columns = {column_name(key): value for key, value in metadata.items() if value not in (None, "")}
    if isinstance(nested := columns.get("reward_model"), Mapping):
        columns[_TARGET_KEYS[-1]] = nested.get("ground_truth")
    parts = _QUOTE.split(prompt) if isinstance(prompt, str) else []
    for key in _TARGET_KEYS:
        if (value := columns.get(key)) in (None, ""):
            continue
        if type(value) not in (str, int, float) or not str(value).strip():
            raise InvalidRequestError(f"the metadata's {key!r} must be text, not {value!r:.100}", "metadata")
        # For rewards that compare with the prompt, verl's data sets repeat the prompt as the ground truth.
        if len(parts) < 3 or str(value).strip() != prompt.strip():
            return str(value)
    advice = "give the text that ocr looks for in the metadata, as text, target or ground_truth"
    if not parts:
        raise InvalidRequestError(f"the prompt is token ids, not text: {advice}", "metadata")
    if len(parts) < 3 or not parts[1].strip():
        raise InvalidRequestError(f"the prompt {prompt[:100]!r} has nothing in double quotes: {advice}", "metadata")
    if len(parts) % 2 == 0 or len(set(parts[1::2])) > 1:
        raise InvalidRequestError(f"the prompt {prompt[:100]!r} has several quotations: {advice}", "metadata")
    return parts[1]
