"""Which reward a spec names, and what every reward checks."""

import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlserve.errors import ConfigError, InvalidRequestError, RewardError, RewardValueError, RLServeError
from rlserve.rewards import absolute_spec, check_spec, load_reward, redact

IMAGES = torch.zeros(2, 3, 4, 4, dtype=torch.uint8)
GOOD = [
    *("color:red", "compressibility", "classifier:a/b:cat", "clip:a/b", "pickscore", "pickscore:a/b", "a.b:c.d"),
    *("ocr:http://localhost#question=Read it", "vqa:http://localhost#mean=arithmetic", "flow-factory:http://localhost"),
    *("a/b.py:f", "judge:http://localhost:1/v1#model=a/b&timeout=2.5", "https://u:p@localhost/score#reward=a"),
]


def test_checking_a_spec_imports_nothing_heavy():
    heavy = {"torch", "transformers", "diffusers", "rapidocr", "onnxruntime", "ray"}
    specs = [*GOOD, "ocr"]
    code = f"import sys, rlserve.rewards as r; [*map(r.check_spec, {specs})]; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "spec",
    [
        *("", "clip", "clip:", "pickscore:", "ocr:", "ocr:a/b", "judge", "judge:localhost:8000", "compressibility:f"),
        *(
            "clipp:a/b",
            "a/b.py",
            "a/b.py:",
            "ftp://localhost/a",
            "http://",
            "http://localhost:port",
            "scorer",
            "custom",
        ),
        *("http://localhost#model=a", "http://localhost#reward", "http://localhost#reward=a&reward=b"),
        *("http://localhost#timeout=0", "http://localhost#timeout=inf", "judge:http://localhost#question=Rate it"),
        *("vqa", "vqa:localhost:1", "vqa:http://localhost#mean=gm", "vqa:http://localhost#question=Is it good?"),
        *("http://localhost#video=gif", "http://localhost#fps=0", "flow-factory:http://localhost#reward=a"),
    ],
)
def test_a_malformed_spec_is_refused(spec):
    with pytest.raises(ConfigError, match="reward") as caught:
        check_spec(spec)
    assert caught.value.param == "reward"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rapidocr", None)
    for function in (check_spec, load_reward):
        with pytest.raises(ConfigError, match=r"rapidocr.*rlserve\[ocr\]"):
            function("ocr")


@given(
    st.sampled_from(
        ["http://", "judge:https://", "judge:", "ftp://", "http:/", "ocr:http://", "vqa:", "flow-factory:http://"]
    ),
    st.sampled_from(["u:{}@localhost", "{}@localhost:1/v1", "localhost/a?key={}", "u:{}@localhost:x#nonsense"]),
    st.text("@/?:%[]1a ", max_size=4),
)
def test_no_form_of_a_url_shows_its_credentials(scheme, form, middle):
    spec = scheme + form.format(f"SECRET{middle}SECRET")
    shown = redact(spec)
    try:
        check_spec(spec)
    except ConfigError as error:
        shown += str(error)
    assert "SECRET" not in shown


def test_redacting_keeps_the_rest():
    assert redact("judge:https://u:p@localhost:1/v1?key=k#model=m") == "judge:https://localhost:1/v1#model=m"
    assert redact("u:p@localhost/score") == "localhost/score"
    assert [redact(spec) for spec in GOOD[:-1]] == GOOD[:-1]


def test_files_and_model_folders_are_anchored(tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/config.json").touch()
    anchored = {
        "a/b.py:f": f"{tmp_path}/a/b.py:f",
        "b.py:Class": f"{tmp_path}/b.py:Class",
        "clip:tuned": f"clip:{tmp_path}/tuned",
        "pickscore:./tuned": f"pickscore:{tmp_path}/tuned",
        "classifier:tuned:a: b": f"classifier:{tmp_path}/tuned:a: b",
    }
    assert {spec: absolute_spec(spec, tmp_path) for spec in anchored} == anchored
    others = [*anchored.values(), "ocr", "ocr:tuned", "clip:score", *(spec for spec in GOOD if ".py" not in spec)]
    assert [absolute_spec(spec, tmp_path) for spec in others] == others


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ((IMAGES / 255, ["a", "b"]), "images"),
        ((IMAGES.permute(0, 2, 3, 1), ["a", "b"]), "images"),
        ((list(IMAGES), ["a", "b"]), "images"),
        ((IMAGES, ["a"]), "prompts"),
        ((IMAGES, "ab"), "prompts"),
        ((IMAGES, ["a", "b"], [{}]), "metadata"),
        ((IMAGES, ["a", "b"], {"a": 1, "b": 2}), "metadata"),
    ],
)
def test_bad_input_is_the_callers_error(arguments, param):
    with pytest.raises(InvalidRequestError, match="color:red") as caught:
        load_reward("color:red")(*arguments)
    assert caught.value.param == param


def test_no_images_give_no_values():
    assert load_reward("compressibility").to("cpu")(IMAGES[:0], []).shape == (0,)


@pytest.mark.parametrize("kind", [RewardError, RewardValueError])
def test_the_errors_cross_processes_and_http(kind):
    error = kind("message", "reward")
    assert type(pickle.loads(pickle.dumps(error))) is type(RLServeError.from_json(error.to_json())) is kind
    assert (error.status, RewardError.code) == (502, "reward_failed")
