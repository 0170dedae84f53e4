"""The generated reference pages are current, and the public names are the ones that they describe."""

import inspect
import re
import runpy

import rlserve
import rlserve.lora
from rlserve.config import ServeConfig
from rlserve.training.config import TrainConfig
from tests.checkout import ROOT
from tests.training.jobs import leaves


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text(encoding="utf-8") == text, "run scripts/write_reference.py"


def test_every_setting_has_a_row():
    for page, names in {"settings": ServeConfig.model_fields, "training-settings": dict(leaves(TrainConfig))}.items():
        text = (ROOT / f"docs/reference/{page}.md").read_text(encoding="utf-8")
        for section, _, name in (each.rpartition(".") for each in names):
            part = text.partition(f"# {section}\n")[2].partition("\n#")[0] if section else text
            assert f"| `{name}` |" in part, f"{page}.md: {section} {name}"


def test_every_export_is_on_the_page_of_the_python_api():
    text = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    names = [*rlserve.__all__, *rlserve.algorithms.__all__, *rlserve.lora.__all__]
    assert [name for name in names if not re.search(rf"[#`.] ?{name}\b", text)] == []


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
