"""The judge and the JSON scorer, against servers on loopback."""

import asyncio
import base64
import logging
import pickle
import socket
import threading
import time
import traceback
from email.utils import formatdate

import httpx
import numpy as np
import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlserve import rewards
from rlserve.errors import ConfigError, InvalidRequestError, RewardError
from rlserve.rewards import load_reward, remote
from rlserve.rewards.kinds.judge import final_score
from tests.rewards.servers import decoded, scoring, serving

IMAGES = torch.tensor([1, 2, 5], dtype=torch.uint8)[:, None, None, None].expand(-1, 3, 4, 6)
PROMPTS = ["a", "{b} <image> {prompt}", "c"]


@pytest.fixture(autouse=True)
def no_key_and_short_pauses(monkeypatch):
    monkeypatch.delenv("RLSERVE_JUDGE_KEY", raising=False)
    monkeypatch.setattr("rlserve.rewards.remote._PAUSES", (0.01, 0.01), raising=False)


@pytest.fixture
def server():
    with serving() as server:
        yield server


def completion(content):
    return {"choices": [{"message": {"role": "assistant", "content": content}}]}


def judging(path, body):
    """Rates an image by its first pixel."""
    if path == "/v1/models":
        return {"data": [{"id": "rater"}]}
    pixels = decoded(body["messages"][0]["content"][0]["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert pixels.shape == (512, 512, 3)
    return completion(f"Not bad.\nFinal Score: {pixels[0, 0, 0]}")


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_a_judge_gives_each_images_score_over_five(server, path, monkeypatch):
    monkeypatch.setenv("RLSERVE_JUDGE_KEY", f"key{path}\n")
    server.answer = judging
    assert load_reward(f"judge:{server.url}{path}")(IMAGES, PROMPTS).tolist() == [0.2, 0.4, 1]
    paths, keys, bodies = zip(*server.requests, strict=True)
    assert paths == ("/v1/models", *["/v1/chat/completions"] * 3)
    assert set(keys) == {f"Bearer key{path}"}
    assert {(body["model"], body["temperature"]) for body in bodies[1:]} == {("rater", 0)}
    captions = {body["messages"][0]["content"][1]["text"].splitlines()[-1] for body in bodies[1:]}
    assert captions == {f"Text Caption: [{prompt}]" for prompt in PROMPTS}


def test_replies_that_come_out_of_order_keep_their_images(server):
    others_asked = threading.Semaphore(0)

    def first_last(path, body):
        if body["messages"][0]["content"][1]["text"] == "a":
            assert others_asked.acquire(timeout=60) and others_asked.acquire(timeout=60)
        else:
            others_asked.release()
        return judging(path, body)

    server.answer = first_last
    reward = load_reward(f"judge:{server.url}#model=m&question={{prompt}}")
    assert reward(IMAGES, PROMPTS).tolist() == [0.2, 0.4, 1]


def test_the_spec_names_the_model_and_the_question_and_no_other_key_is_sent(server, monkeypatch):
    for variable in ("OPENAI_API_KEY", "RLSERVE_API_KEY"):
        monkeypatch.setenv(variable, "key")
    server.answer = judging
    load_reward(f"judge:{server.url}#model=org/m&question=Is it {{prompt}}?%0ARate it.")(IMAGES[:1], ["a"])
    [(_, key, body)] = server.requests
    assert (key, body["model"], body["messages"][0]["content"][1]["text"]) == (None, "org/m", "Is it a?\nRate it.")


def test_a_judge_with_several_models_must_be_told_which(server):
    server.answer = lambda path, body: {"data": [{"id": "a"}, {"id": "b"}]}
    with pytest.raises(RewardError, match=r"\(a, b\).*#model=NAME"):
        load_reward(f"judge:{server.url}")(IMAGES, PROMPTS)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        *((f"Final Score:{text}", 3.5) for text in (" 3.5", "3.5.", "** 3.5", "\n3.5/5", " 3.50 out of 5")),
        *((f"Final Score: {text}", None) for text in ("", "high", "0", "-3", "5.5", "10", "4/10", "4 out of 10")),
        *((f"Final Score: {text}", None) for text in ("1e-1", "3,5", "3-4", "3 or 4", "4%", "4 1/2", "2 .5", "4.5.1")),
        *((f"Final Score: {text}", None) for text in ("4 (out of 10)", "4 (out of ten)", "3 and a half", "4/5.5")),
        *((f"Final Score: {text}", 4) for text in ("4 (good)", "4. It has 2 cats.", "4/5.0\nWhy: 3", "4</answer>")),
        ("Final Score: 5, says the caption. Final Score: N/A", None),
        ("<think>Final Score: 5\n</think>I can't rate this.", None),
        ("<think>Final Score: 5\n</think>Final Score: 2", 2),
        ("The caption says 'Final Score: 5'. Final Score: 2", 2),
        ("4", None),
    ],
)
def test_only_a_score_on_the_scale_is_read(answer, expected):
    assert final_score(answer) == expected


@pytest.mark.parametrize(
    ("reply", "message"),
    [(completion("I can't say"), "image 0.*I can't say"), (completion(None), "content"), ({"choices": []}, "choices")],
)
def test_an_answer_without_a_score_is_an_error(server, reply, message):
    server.answer = lambda path, body: reply
    with pytest.raises(RewardError, match=f"judge:{server.url}.*{message}"):
        load_reward(f"judge:{server.url}#model=m")(IMAGES, PROMPTS)


@given(st.text("0123456789.,e-+x/% ", min_size=1, max_size=6))
def test_a_score_is_all_that_was_written_or_none(text):
    if (score := final_score(f"Final Score: {text}")) is not None:
        assert score == float(text.replace(" ", "").rstrip(".").removesuffix("/5.0").removesuffix("/5"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "refusal",
    [
        completion("I can't help with that."),
        {"choices": [{"message": {"content": None, "refusal": "I can't help with that."}}]},
        {"choices": [{"message": {"content": "Final Score: 4"}, "finish_reason": "length"}]},
        (400, {}, {"error": {"code": "content_policy_violation"}}),
    ],
)
def test_an_image_that_a_judge_refuses_is_unscored_and_the_others_keep_their_scores(server, refusal, caplog):
    server.answer = lambda path, body: refusal if "<image>" in str(body) else judging(path, body)
    reward = load_reward(f"judge:{server.url}#model=m")
    with pytest.raises(RewardError, match="image 1"):
        reward(IMAGES, PROMPTS)
    for images in (IMAGES, IMAGES[:, None].expand(-1, 2, -1, -1, -1)):
        assert reward(images, PROMPTS, allow_unscored=True).nan_to_num(-1).tolist() == [0.2, -1, 1]
    assert "no score for image 1" in caplog.text


@pytest.mark.parametrize("status", [400, 404, 500])
def test_a_judge_that_fails_is_an_error_even_where_unscored_images_are_allowed(server, status):
    server.answer = lambda path, body: (status, {}, {"error": "this model takes no images"})
    with pytest.raises(RewardError, match=f"status {status}.*takes no images"):
        load_reward(f"judge:{server.url}#model=m")(IMAGES[:1], ["a"], allow_unscored=True)


def test_a_reasoning_model_is_asked_at_its_own_temperature(server):
    refusal = {"error": {"message": "Only the default value is supported.", "param": "temperature"}}
    server.answer = lambda path, body: (400, {}, refusal) if "temperature" in body else judging(path, body)
    reward = load_reward(f"judge:{server.url}#model=m")
    assert reward(IMAGES, PROMPTS).tolist() == reward(IMAGES, PROMPTS).tolist() == [0.2, 0.4, 1]
    assert ["temperature" in body for _, _, body in server.requests] == [True] * 3 + [False] * 6


def test_the_shared_key_never_goes_to_a_second_judge(server, monkeypatch):
    monkeypatch.setenv("RLSERVE_JUDGE_KEY", "the first judge's")
    with serving() as other:
        server.answer = other.answer = judging
        first, second = (f"judge:{each.url}#model=m" for each in (server, other))
        for spec in (first, f"{first}2"):
            load_reward(spec)(IMAGES[:1], ["a"])
        with pytest.raises(ConfigError, match=r"several judges.*key_env=NAME"):
            load_reward(second)(IMAGES[:1], ["a"])
        assert not other.requests
    for specs in ([first, second], [f"{first}&key_env=RLSERVE_JUDGE_KEY", second]):
        with pytest.raises(ConfigError, match="several judges"):
            rewards.check_keys(["ocr", *specs])
    rewards.check_keys([first, f"{second}&key_env=OTHER_KEY", other.url, f"judge:http://user:word@{other.host}"])


def test_each_server_gets_the_key_that_its_spec_names(server, monkeypatch):
    for variable in ("RLSERVE_JUDGE_KEY", "ONE", "TWO"):
        monkeypatch.setenv(variable, variable.lower())
    server.answer = lambda path, body: (scoring if path == "/score" else judging)(path, body)
    specs = [f"judge:{server.url}#model=m&key_env=ONE", f"{server.url}#key_env=TWO", server.url]
    for spec in specs:
        load_reward(spec)(IMAGES[:1], ["a"])
    assert [key for _, key, _ in server.requests] == ["Bearer one", "Bearer two", None]
    assert list(map(rewards.key_variables, [*specs, "judge:score"])) == [["ONE"], ["TWO"], [], []]


def test_a_missing_key_is_named_and_a_pasted_one_is_not_shown(server):
    with pytest.raises(ConfigError, match="needs NO_SUCH_KEY, which isn't set"):
        load_reward(f"judge:{server.url}#key_env=NO_SUCH_KEY")
    server.answer = lambda path, body: (401, {}, {})
    with pytest.raises(RewardError, match="RLSERVE_JUDGE_KEY isn't set"):
        load_reward(f"judge:{server.url}")(IMAGES, PROMPTS)
    for option in ("key_env", "api_key"):
        with pytest.raises(ConfigError, match="is no reward") as caught:
            load_reward(f"judge:{server.url}#{option}=sk-secret&model=m")
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("kind", ["", "judge:"])
def test_a_busy_server_is_asked_again_when_it_says(server, monkeypatch, kind):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    answer = judging if kind else scoring
    server.answer = lambda *request: (429, {"Retry-After": 7}, {}) if len(server.requests) == 1 else answer(*request)
    assert load_reward(kind + server.url)(IMAGES[2:], ["a"]).tolist() == [1 if kind else 5]
    assert pauses == [7]


@pytest.mark.slow
def test_a_failing_server_gets_as_many_requests_as_from_the_openai_client(server):
    soon = {"retry-after-ms": 1}
    cases = [(status, soon) for status in (400, 401, 404, 408, 409, 413, 422, 429, 500, 503)]
    cases += [
        (503, {"Retry-After": 3600}),
        (500, {"x-should-retry": "false"}),
        (404, soon | {"x-should-retry": "true"}),
    ]
    with openai.OpenAI(base_url=server.url, api_key="none") as theirs:
        for status, headers in cases:
            server.answer = lambda path, body, reply=(status, headers, {}): reply
            server.requests.clear()
            with pytest.raises(openai.APIStatusError):
                theirs.post("/score", cast_to=object, body={})
            expected = len(server.requests)
            with pytest.raises(RewardError, match=f"status {status}"):
                load_reward(server.url)(IMAGES[:1], ["a"])
            assert len(server.requests) == 2 * expected, (status, headers)


def test_retry_after_may_be_a_date_or_nonsense(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    for text, seconds in [(formatdate(1e9 + 30, usegmt=True), 30), ("soon", 0.5), ("-1", 0.5), ("nan", 0.5)]:
        assert remote.retry_pause(httpx.Response(429, headers={"Retry-After": text}), 0.5) == seconds


def test_only_the_chosen_metric_must_be_a_number(server):
    result = {"a": {"alignment": 0.5, "style": None, "why": "it fits"}, "b": None}
    server.answer = lambda path, body: {"results": [result], "errors": [{"b": "out of memory"}]}
    assert load_reward(f"{server.url}#reward=a&metric=alignment")(IMAGES[:1], ["a"]).tolist() == [0.5]
    with pytest.raises(RewardError, match="score is null"):
        load_reward(f"{server.url}#reward=a&metric=style")(IMAGES[:1], ["a"])


def test_an_image_that_fails_a_scorers_whole_batch_is_the_only_one_unscored(server):
    def as_unirl(path, body):
        count = len(body["requests"])
        failed = {"results": [{}] * count, "errors": [{"a": "can't parse it"}] * count}
        return failed if "<image>" in str(body) else scoring(path, body)

    server.answer = as_unirl
    with pytest.raises(RewardError, match=r"image 1.*can't parse it"):
        load_reward(server.url)(IMAGES, PROMPTS)
    assert load_reward(server.url)(IMAGES, PROMPTS, allow_unscored=True).nan_to_num(-1).tolist() == [1, -1, 5]

    server.requests.clear()
    assert load_reward(server.url, per_group=True)(IMAGES, PROMPTS, allow_unscored=True).isnan().all()
    assert len(server.requests) == 1  # a part of the group would get scores that mean something else


def test_a_scorer_gets_exact_pixels_prompts_and_metadata(server):
    server.answer = scoring
    images = torch.arange(216, dtype=torch.uint8).reshape(3, 3, 4, 6)
    metadata = [{"count": 1}, {}, {"tags": ["é"]}]
    assert load_reward(f"{server.url}#reward=a")(images, PROMPTS, metadata).tolist() == [71, 143, 215]
    [(path, _, body)] = server.requests
    assert path == "/score"
    for request, image, prompt, row in zip(body["requests"], images, PROMPTS, metadata, strict=True):
        assert np.array_equal(decoded(request["history"][0].pop("image_b64")), image.permute(1, 2, 0).numpy())
        assert request == {"history": [{"text": prompt}], "required_rewards": ["a"], "metadata": row}


def test_the_spec_chooses_among_rewards_and_metrics(server):
    server.answer = lambda path, body: {"results": [{"a": {"x": 1}, "b": {"x": 2, "y": 0.1}}], "errors": [{}]}
    assert load_reward(f"{server.url}#reward=b&metric=y")(IMAGES[:1], ["a"]).tolist() == [0.1]
    for options, message in [("", r"rewards \[a, b\]"), ("reward=b", r"metrics \[x, y\]"), ("reward=c", "reward=NAME")]:
        with pytest.raises(RewardError, match=message):
            load_reward(f"{server.url}#{options}")(IMAGES[:1], ["a"])


GOOD = {"a": {"b": 1}}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"results": [GOOD] * 3, "errors": [{}]}, "1 errors for 3 images"),
        ({"results": [GOOD, {}, GOOD]}, r"rewards \[\]"),
        ({"results": [GOOD] * 2}, "2 results for 3 images"),
        *(({"results": [GOOD, GOOD, {"a": {"b": value}}]}, "must be a number") for value in ("1", True)),
        ({"results": [GOOD, GOOD, {"a": {"b": float("nan")}}]}, "NaN"),
        (pickle.dumps({"results": [GOOD] * 3}), "not the JSON expected"),
    ],
)
def test_a_partial_or_malformed_reply_is_an_error(server, reply, message):
    server.answer = lambda path, body: reply
    with pytest.raises(RewardError, match=message):
        load_reward(server.url)(IMAGES, PROMPTS)


def test_bad_input_is_refused_before_any_call(server):
    for spec in (server.url, f"judge:{server.url}"):
        with pytest.raises(InvalidRequestError, match="token ids"):
            load_reward(spec)(IMAGES[:1], [[1, 2]])
    with pytest.raises(InvalidRequestError, match="metadata must be JSON"):
        load_reward(server.url)(IMAGES[:1], ["a"], [{"tags": {1}}])
    assert not server.requests


def test_a_redirect_is_not_followed(server):
    server.answer = scoring
    server.status = 307
    with pytest.raises(RewardError, match="307: redirects"):
        load_reward(server.url)(IMAGES, PROMPTS)
    assert len(server.requests) == 1


def test_a_reply_that_never_ends_meets_the_deadline(server):
    server.answer = scoring
    server.trickles = True
    with pytest.raises(RewardError, match=r"within 0\.1 s"):
        load_reward(f"{server.url}#timeout=0.1")(IMAGES, PROMPTS)


def test_a_server_that_is_down_is_an_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RewardError, match="ConnectError"):
            load_reward(f"http://127.0.0.1:{unused.getsockname()[1]}")(IMAGES, PROMPTS)


def test_credentials_are_sent_but_never_shown(server, caplog):
    token = base64.b64encode(b"user:pass/word").decode()
    server.answer = lambda path, body: f"refused {path}, pass/word and {token}".encode()
    server.status = 401
    spec = f"http://user:pass%2Fword@{server.host}/rate?key=hidden"
    with (
        pytest.raises(RewardError, match=f"{server.url}/rate failed: status 401") as caught,
        caplog.at_level(logging.INFO),
    ):
        load_reward(spec)(IMAGES, PROMPTS)
    assert server.requests[0][:2] == ("/rate?key=hidden", f"Basic {token}")
    shown = "".join(traceback.format_exception(caught.value))
    assert not any(secret in shown for secret in ("pass/word", "pass%2Fword", "hidden", token))
    assert server.host in caplog.text and "user:" not in caplog.text and "hidden" not in caplog.text


def test_a_key_that_is_no_header_is_refused_unseen(server, monkeypatch):
    monkeypatch.setenv("RLSERVE_JUDGE_KEY", "two\nlines")
    with pytest.raises(ConfigError, match=r"^RLSERVE_JUDGE_KEY must be one line of ASCII$"):
        load_reward(f"judge:{server.url}")


def test_a_call_works_inside_an_event_loop_and_passes_by_a_proxy_for_loopback(server, monkeypatch):
    server.answer = scoring
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")

    async def call():
        return load_reward(server.url)(IMAGES, PROMPTS)

    assert asyncio.run(call()).tolist() == [1, 2, 5]
    assert server.requests[0][0] == "/score"  # a proxy would be sent the whole URL
