"""The names, arguments, settings and flags that the releases' docs show are still accepted. Additions pass."""

import contextlib
import inspect
import json
import pkgutil
import re
from importlib.metadata import EntryPoint
from pathlib import Path

import pydantic
import pytest
import torch
from peft import PeftModel

import rlserve
from rlserve.cli import main
from rlserve.lora import DiffusionLoRAManager, LoRARequest
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.lora.table import LayerTable
from tests.release.reference import QUICK, STORED, Reference, difference


def released(part):
    return json.loads((Path(__file__).parent / "surface" / f"{part}.json").read_text())


def assert_takes(function, parameters, where):
    """`parameters` are as in a signature, such as ["name", "pinned=true", "*", "timeout=null"], with JSON defaults."""
    signature = inspect.signature(function)
    positional = [each.partition("=")[0] for each in parameters[: [*parameters, "*"].index("*")]]
    named = [each.partition("=") for each in parameters if each != "*"]
    for given in (positional, [name for name in positional if name in parameters]):
        bound = signature.bind_partial(*given).arguments
        assert all(value == name or isinstance(value, tuple) for name, value in bound.items()), where
    own = [name for name in positional[:1] if name == "self"]
    signature.bind(*own, **{name: None for name, _, _ in named if name != "self"})
    signature.bind(*own, **{name: None for name, optional, _ in named if not optional and name != "self"})
    for name, _, default in named:
        if default not in ("", "...") and name in signature.parameters:
            assert signature.parameters[name].default == json.loads(default), (where, name)


NAMES = [*released("names").items(), *json.loads((Path(__file__).parent / "second/names.json").read_text()).items()]


@pytest.mark.parametrize(("path", "parameters"), NAMES, ids=[path for path, _ in NAMES])
def test_a_name_is_there_and_takes_its_arguments(path, parameters):
    found = pkgutil.resolve_name(path)
    if parameters is not None:
        assert_takes(found, parameters, path)
    if path.endswith("_async") and "stream" not in path:
        assert inspect.iscoroutinefunction(found)


def test_a_star_import_gives_the_top_level_names():
    names = {path.partition(":")[2] for path, _ in NAMES if re.fullmatch(r"rlserve:\w+", path)}
    assert names - {"lora"} <= set(rlserve.__all__)


def test_results_keep_their_fields():
    batch, model = rlserve.Batch.load(STORED / "batch.safetensors"), Reference("policy-3").model
    scored = rlserve.score(model, batch, 0)
    results = {
        "batch": batch,
        "settings": batch.settings,
        "scored": scored,
        "parity": rlserve.check_parity(model, batch[0]),
        "adapter": read_adapter(model),
    }
    for kind, names in released("fields").items():
        assert [name for name in names if not hasattr(results[kind], name)] == [], kind
    for name, unpacked in zip(released("fields")["scored"], scored, strict=True):
        assert unpacked is getattr(scored, name)


@pytest.mark.parametrize("name", released("errors"))
def test_an_error_keeps_its_status_code_and_bases(name):
    kind, then = getattr(rlserve.errors, name), released("errors")[name]
    error = kind("message", "param")
    assert (kind.status, kind.code, error.message, error.param) == (then["status"], then["code"], "message", "param")
    assert set(then["bases"]) <= {base.__name__ for base in kind.__mro__}
    assert type(rlserve.RLServeError.from_json(error.to_json())) is kind


def test_the_windows_are_the_same():
    assert rlserve.sliding_window(7, size=2, within=range(9), every=3, stride=2) == range(4, 6)
    assert rlserve.random_window(0, size=2, within=range(9)) == range(6, 8)


def settings_class(*fields):
    """Settings have no public import path, so their class is known by its fields."""
    found, waiting = [], [pydantic.BaseModel]
    while waiting:
        kind = waiting.pop()
        waiting += kind.__subclasses__()
        if kind.__module__.startswith("rlserve.") and set(fields) <= set(kind.model_fields):
            found.append(kind)
    return min(found, key=lambda kind: len(kind.model_fields))


def assert_holds(now, then, where):
    if isinstance(then, dict) and then:
        for key, value in then.items():
            assert_holds(now[key], value, f"{where}.{key}")
    else:
        assert now == then, where


# Changed on purpose, with the upgrade step in the changelog.
NEW_DEFAULTS = {"serve": {"max_queued_bytes": 4 << 30, "max_body_bytes": 128 << 20}, "train": {}}


@pytest.mark.parametrize(("command", "fields"), [("serve", ("replicas", "state_dir")), ("train", ("reward", "lora"))])
def test_settings_keep_their_defaults_and_are_accepted(command, fields, tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert main([command, *["--config"] * (command == "serve"), str(tmp_path / "empty.yaml")]) == 1  # loads the class
    kind, then = settings_class("model", *fields), released("settings")[command]
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert all(f"`{name}`" in changelog for name in NEW_DEFAULTS[command])
    defaults = then["defaults"] | NEW_DEFAULTS[command]
    assert_holds(kind.model_validate(then["required"]).model_dump(mode="json"), defaults, command)
    for values in (then["defaults"], *then["examples"]):
        assert_holds(kind.model_validate(values).model_dump(mode="json"), values, command)


def test_a_serve_config_builds(cluster):
    from ray import serve

    from rlserve.serving.app import build

    assert isinstance(build({"model": str(STORED / "model"), "replicas": 2}), serve.Application)


@pytest.mark.parametrize("line", released("commands"))
def test_a_command_takes_its_flags(line, capsys):
    """One unknown flag stops the command before it does anything, and the message lists all that are unknown."""
    with contextlib.suppress(SystemExit):
        main([*line.split(), "--never-a-flag"])
    assert re.search(r"unrecognized arguments: --never-a-flag\b(?! -)", capsys.readouterr().err)


def test_checking_an_adapter():
    assert main(["check", str(STORED / "adapters" / "style"), "--model", str(STORED / "model")]) == 0


def test_the_entry_points():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    targets = {}
    for table in ("project.scripts", 'project.entry-points."verl.plugins"'):
        section = project.partition(f"[{table}]\n")[2].partition("\n[")[0]
        targets[table] = re.search(r'^rlserve = "(.+)"', section, re.MULTILINE)[1]
    script, plugin = targets.values()
    assert EntryPoint("rlserve", script, "console_scripts").load() is main
    package = Path(rlserve.__file__).parent
    module = package.joinpath(*plugin.partition(":")[0].split(".")[1:])  # importing it would need verl
    assert module.with_suffix(".py").is_file() or (module / "__init__.py").is_file()
    assert (package / "__main__.py").is_file()


def test_converting_an_adapter_without_a_service(tmp_path):
    base = Reference()
    adapter = read_adapter(STORED / "adapters" / "style", table=LayerTable.of(base.pipeline))
    adapter.check_finite()
    write_peft(adapter, tmp_path)
    PeftModel.from_pretrained(base.pipeline.transformer, tmp_path)
    assert difference(base.image("a", 1, **QUICK), Reference("style").image("a", 1, **QUICK)) <= 1


def test_the_manager_drives_a_pipeline():
    base = Reference()
    manager = DiffusionLoRAManager(base.pipeline, torch.device("cpu"), torch.float32, max_cached_adapters=4)
    manager.set_active_adapter(LoRARequest("style", 1, str(STORED / "adapters" / "style")), lora_scale=0.8)
    assert manager.list_adapters() == [1]
    assert difference(base.image("a", 1, **QUICK), Reference("style").image("a", 1, scale=0.8, **QUICK)) <= 1
    manager.set_active_adapter(None)
    assert difference(base.image("a", 1, **QUICK), Reference().image("a", 1, **QUICK)) <= 1
