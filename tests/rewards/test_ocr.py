"""The OCR reward, with RapidOCR's real weights on rendered text."""

import socket

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from rlserve.errors import InvalidRequestError
from rlserve.rewards import load_reward

pytest.importorskip("rapidfuzz")

from rlserve.rewards.kinds.ocr import spelling_score
from rlserve.rewards.rows import target_text


def sign(text):
    picture = Image.new("RGB", (256, 256), "navy")
    ImageDraw.Draw(picture).multiline_text((24, 60), text, "yellow", ImageFont.load_default(44), spacing=24)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


@pytest.mark.slow
def test_rendered_text_is_read_without_a_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments: pytest.fail("the reader looked up a host"))
    images = torch.stack([sign("Fresh\nBread"), sign("Fresh\nBroad"), sign("")])
    prompts = ['a sign that says "fresh bread"', (1, 2), 'the word "Open"']
    assert load_reward("ocr")(images, prompts, [{}, {"text": "FRESH BREAD"}, {}]).tolist() == [1, 0.9, 0]


@pytest.mark.slow
def test_an_edit_is_scored_against_verls_ground_truth():
    images, row = torch.stack([sign("SHUT"), sign("OPEN")]), {"reward_model": {"ground_truth": "SHUT"}}
    assert load_reward("ocr")(images, ['replace "OPEN" with "SHUT"'] * 2, [row] * 2).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("found", "target", "expected"),
    [
        ("We are OPEN today", "open", 1),
        ("helloworld", "Hello World", 1),
        ("kitten", "sitting", 1 - 3 / 7),
        ("ope", "open", 0.75),
        ("Caféouvert", "cafe\u0301\xa0ou\nvert", 1),
        ("", "open", 0),
        ("something else entirely", "open", 0),
    ],
)
def test_the_score_is_one_minus_the_edits_for_each_letter(found, target, expected):
    assert spelling_score(found, target) == expected


@given(st.text("abA ", max_size=8), st.text("ab", min_size=1, max_size=4))
def test_only_the_whole_target_scores_one(found, target):
    score = spelling_score(found, target)
    assert 0 <= score <= 1
    assert (score == 1) == (target in found.lower().replace(" ", ""))


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"reward_model": {"style": "rule", "ground_truth": "SHUT"}}, "SHUT"),
        ({"reward_model.ground_truth": "SHUT"}, "SHUT"),
        ({"Ground Truth": "z"}, "z"),
        ({"text": "x", "target": "y"}, "x"),
        ({"text": "", "target": 2024}, "2024"),
        ({"ground_truth": "z"}, "z"),
    ],
)
def test_the_metadata_comes_before_any_quotation(metadata, expected):
    assert target_text('signs with "a" and "b"', metadata) == expected


@pytest.mark.parametrize("prompt", ['it says "OPEN"', "it says “OPEN”", '"OPEN" above "OPEN"'])
def test_one_quotation_is_the_target_even_if_the_ground_truth_repeats_the_prompt(prompt):
    assert target_text(prompt, {}) == target_text(prompt, {"reward_model": {"ground_truth": prompt}}) == "OPEN"


@pytest.mark.parametrize(
    ("prompt", "metadata"),
    [
        ("a sign", {}),
        ('replace "OPEN" with "SHUT"', {}),
        ('a 12" sign that says "OPEN"', {}),
        ('replace "A" with "B"', {"reward_model": {"ground_truth": 'replace "A" with "B"'}}),
        ('a 12" ruler', {}),
        ('a " " sign', {}),
        ((1, 2), {}),
        ('"a"', {"text": ["a"]}),
        ('"a"', {"text": " "}),
    ],
)
def test_no_target_is_the_callers_error(prompt, metadata):
    with pytest.raises(InvalidRequestError, match="metadata"):
        target_text(prompt, metadata)
