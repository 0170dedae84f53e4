"""The generated reference pages are current, and the public names are the ones that they describe."""

import inspect
import runpy

import rlserve
import rlserve.lora
from tests.checkout import ROOT


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text(encoding="utf-8") == text, "run scripts/write_reference.py"


def public(thing):
    return {name for name, _ in inspect.getmembers(thing) if not name.startswith("_") and not name.endswith("_async")}


def test_the_public_names():
    assert public(rlserve) == {
        *("connect", "launch", "Client", "Policy", "Batch", "score", "predict", "check_parity"),
        *("sliding_window", "tree_advantages", "random_window", "RLServeError", "errors", "train"),
    }
    assert set(rlserve.lora.__all__) == {"Adapter", "DiffusionLoRAManager", "LoRARequest"}
    assert public(rlserve.Policy) == {"rollout", "generate", "stream", "hold", "full"}
    assert public(rlserve.Client) == {
        *("publish", "policy", "rollout", "generate", "reward", "remove", "pin", "status", "sleep", "wake", "close"),
        *("download", "stream", "reward_outputs", "add_lora", "remove_lora", "pin_lora", "list_loras"),
    }
