"""`ocr:URL` and `vqa:URL`, against a chat server on loopback."""

import json
import math

import pytest
import torch

from rlserve.errors import ConfigError, RewardError
from rlserve.rewards import check_keys, check_rows, load_reward
from tests.rewards.servers import decoded, serving

IMAGES = torch.arange(3, dtype=torch.uint8)[:, None, None, None].expand(-1, 3, 4, 6)
QUESTIONS = [["How many cats are there?", "two"], ["Is a cat red?", "Yes"]]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("RLSERVE_JUDGE_KEY", raising=False)
    with serving() as server:
        yield server


def asked(body):
    """The image's index and the question."""
    image, text = body["messages"][0]["content"]
    pixels = decoded(image["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert pixels.shape == (4, 6, 3)
    return int(pixels.max()), text["text"]


def saying(content, finish_reason="stop", **others):
    return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason, **others}]}


def predicting(probabilities):
    top = [{"token": token, "logprob": math.log(each), "bytes": None} for token, each in probabilities.items()]
    return saying(top[0]["token"], "length", logprobs={"content": [top[0] | {"top_logprobs": top}]})


def test_ocr_scores_the_transcript_and_never_shows_the_target(server):
    transcripts = ["We bake FRESH\nbread", "<think>fresh bread?</think>Fresh Broad", ""]
    server.answer = lambda path, body: saying(transcripts[asked(body)[0]])
    assert load_reward(f"ocr:{server.url}#model=m")(IMAGES, ['a sign "Fresh Bread"'] * 3).tolist() == [1, 0.9, 0]
    assert {(path, body["temperature"]) for path, _, body in server.requests} == {("/v1/chat/completions", 0)}
    assert "bread" not in str(server.requests).lower()
    load_reward(f"ocr:{server.url}#model=m&question=Read it.")(IMAGES[:1], [(1, 2)], [{"text": "a"}])
    assert asked(server.requests[-1][2]) == (0, "Read it.")


def test_an_endless_transcript_scores_zero_and_a_missing_one_is_unscored(server):
    refusal = {"choices": [{"message": {"content": None, "refusal": "No."}}]}
    replies = [saying("ab" * 99, "length"), saying("<think>open", "length"), refusal]
    server.answer = lambda path, body: replies[asked(body)[0]]
    values = load_reward(f"ocr:{server.url}#model=m")(IMAGES, ['"open"'] * 3, allow_unscored=True)
    assert values.nan_to_num(-1).tolist() == [0, -1, -1]


def answering(path, body):
    assert (body["logprobs"], body["max_completion_tokens"], body["temperature"]) == (True, 1, 1)
    index, question = asked(body)
    if question.startswith("How many"):
        return predicting({"three": 0.5, "Two": 0.2, "2": 0.1, " two": 0.06, "Yes": 0.04} if index < 2 else {"9": 1})
    return predicting({"No": 0.5, "Yes": 0.1 * (index + 1), " yes": 0.05, "YES": 0.02, "Yesterday": 0.01})


def test_without_questions_the_score_is_the_probability_of_yes(server):
    server.answer = answering
    values = load_reward(f"vqa:{server.url}#model=m")(IMAGES, ["a", "{b}", "c"])
    assert values.tolist() == pytest.approx([0.15, 0.25, 0.35])
    question = 'Does this image show "{b}"? Answer the question with Yes or No.'
    assert (1, question) in [asked(body) for _, _, body in server.requests]


@pytest.mark.parametrize(
    ("option", "expected"), [("", [(0.36 * 0.15) ** 0.5, 0.5, 0]), ("&mean=arithmetic", [0.255, 0.5, 0.175])]
)
def test_a_rows_questions_give_the_mean_probability_of_their_answers(server, option, expected):
    server.answer = answering
    rows = [{"vqa_list": QUESTIONS}, {"vqa_list": [["Is it dark?", "no"]]}, {"vqa_list": json.dumps(QUESTIONS)}]
    assert load_reward(f"vqa:{server.url}#model=m{option}")(IMAGES, ["a"] * 3, rows).tolist() == pytest.approx(expected)
    assert (1, "Is it dark? Answer in one word.") in [asked(body) for _, _, body in server.requests]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (saying("Yes"), "no top_logprobs"),
        (saying("Yes", logprobs=None), "no top_logprobs"),
        (saying("Yes", logprobs={"content": []}), "no top_logprobs"),
        (predicting({"<think>": 0.999, "Yes": 1e-6}), "starts with '<think>', not with yes or no"),
        (saying(None, "content_filter"), "refused"),
    ],
)
def test_a_model_that_gives_no_probability_of_yes_gives_no_score(server, reply, message):
    server.answer = lambda path, body: reply
    with pytest.raises(RewardError, match=message):
        load_reward(f"vqa:{server.url}#model=m")(IMAGES[:1], ["a"], [{"vqa_list": QUESTIONS[1:]}])


@pytest.mark.parametrize(
    "questions", [["Is it red?"], [["Which colour?", "red"]], [["How many?", 12]], "[['a', 'yes']]"]
)
def test_questions_that_cannot_be_scored_are_refused_before_a_job(questions):
    check_rows("vqa:http://127.0.0.1", ["a", "b"], [{"vqa_list": [["How many?", 3]]}, {"vqa_list": ""}])
    with pytest.raises(ConfigError, match="the row 'b' can't be scored: vqa_list must be"):
        check_rows("vqa:http://127.0.0.1", ["a", "b"], [{}, {"vqa_list": questions}])


def test_a_row_without_a_target_is_refused_before_a_job():
    with pytest.raises(ConfigError, match="double quotes"):
        check_rows("ocr:http://127.0.0.1", ["an owl"], [{}])


def test_the_judges_key_goes_to_one_chat_server_and_to_no_scoring_server(server, monkeypatch):
    monkeypatch.setenv("RLSERVE_JUDGE_KEY", "for this chat server")
    server.answer = lambda path, body: saying("a") | {"rewards": [1]}
    for spec in (f"ocr:{server.url}#model=m", f"flow-factory:{server.url}"):
        load_reward(spec)(IMAGES[:1], ['"a"'])
    assert [key for _, key, _ in server.requests] == ["Bearer for this chat server", None]
    with pytest.raises(ConfigError, match="several judges"):
        check_keys(["ocr:http://127.0.0.1:1", "vqa:http://127.0.0.1:2"])
