"""No command loses a value when a flag is repeated: it keeps both, or refuses. Every flag of every parser is tried."""

import argparse
import importlib

import pytest

from rlserve import cli
from rlserve.cli import main

NEEDED = {"train": ["job.yaml"], "publish": ["name", "path"], "check": ["--model", "m"], "export": ["source", "out"]}
VALUES = [("11", "22"), ("11x11", "22x22"), ("auto", "keep")]  # the first pair that a flag takes is used


def flags():
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"rlserve.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            if action.option_strings and (action.nargs != 0 or isinstance(action, argparse.BooleanOptionalAction)):
                yield command, action


def two_uses(action):
    if action.nargs == 0:
        return [[each] for each in action.option_strings]  # --x and --no-x
    for pair in [list(action.choices)[:2]] if action.choices else VALUES:
        try:
            list(map(action.type or str, pair))
        except (ValueError, argparse.ArgumentTypeError):
            continue
        return [[action.option_strings[0], value] for value in pair]
    raise AssertionError(f"add values for {action.option_strings[0]} to VALUES")


@pytest.mark.slow
@pytest.mark.parametrize("command", cli._COMMANDS)
def test_a_repeated_flag_keeps_both_values_or_is_refused(command, monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(f"rlserve.cli.{command}.run", seen.append)
    actions = [action for name, action in flags() if name == command]
    assert actions
    for action in actions:
        first, second = two_uses(action)
        needed = [] if first[0] in NEEDED.get(command, ()) else NEEDED.get(command, [])
        assert main([command, *needed, *first, *first]) == 0  # the same value twice loses nothing
        try:
            main([command, *needed, *first, *second])
        except SystemExit:
            error = capsys.readouterr().err.splitlines()[-1]
            assert first[0] in error and "given twice" in error
        else:
            assert getattr(seen[-1], action.dest) == [first[-1], second[-1]], first[0]


def test_a_switch_keeps_its_meaning(monkeypatch):
    seen = []
    monkeypatch.setattr("rlserve.cli.serve.run", seen.append)
    for words in ([], ["--compile"], ["--no-compile"]):
        main(["serve", *words])
    assert [each.compile for each in seen] == [None, True, False]


def test_a_job_s_setting_is_overridden_only_once(monkeypatch, capsys):
    monkeypatch.setattr("rlserve.cli.train.run", lambda args: None)
    with pytest.raises(SystemExit):
        main(["train", "job.yaml", "reward=ocr", "--out", "there", "reward=pickscore"])
    assert "reward is given twice" in capsys.readouterr().err
