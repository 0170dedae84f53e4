"""Follows a page from top to bottom in the working directory, as a reader would. pages.py lists the markers."""

import ast
import contextlib
import importlib.util
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rlserve
from rlserve import cli
from rlserve.config import ServeConfig, parse
from rlserve.training import config as training_config
from rlserve.training import launch as training
from rlserve.training.config import load_config
from tests.checkout import ROOT
from tests.docs.services import StandIn, serve_settings

DEFAULT_URL = "http://127.0.0.1:8000"
_SET_UP = ("pip", "git", "source", "python -m venv", "python3 -m venv", "scripts/", ".ci/", ".venv/", "cd rlserve")
_HARMLESS = {"curl", "cat", "cp", "echo", "grep", "head", "ls", "mkdir", "printf", "python", "tail"}


def commands(code):
    lines = (line.strip() for line in code.replace("\\\n", "").splitlines())
    found, started = [], ""
    for line in lines:
        with contextlib.suppress(ValueError):  # a quotation may go on in the next line
            if shlex.split(started := f"{started}\n{line}".strip(), comments=True):
                found.append(started)
            started = ""
    assert not started, f"a quotation doesn't end: {started}"
    return found


class Reader:
    """`models` gives a folder for each placeholder such as MODEL. `overrides` shorten every training job."""

    def __init__(self, services, patch, models, names, overrides):
        self.services, self.patch, self.models, self.overrides = services, patch, models, overrides
        self.names = {"__name__": "__main__", **names}
        patch.setattr(rlserve, "launch", services.launch, raising=False)

    def follow(self, block, page):
        code = block.code.replace("vllm.lora.request", "rlserve.lora")
        for word in set(re.findall(r"\b(?:VIDEO_|EDIT_)?MODEL\b", code)):
            self.names[word] = str(self.models(word))
            if block.language != "python" or block.file:
                folder = repr(self.names[word]) if block.language == "python" else self.names[word]
                code = re.sub(rf"\b{word}\b", folder, code)
        module = block.after("needs module")
        runs = importlib.util.find_spec(module) is not None if module else block.after("needs") is None
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(code, encoding="utf-8")
        if block.language == "yaml":
            self._check_yaml(code, block.marker)
        elif block.language == "python":
            _check_names(code)
            if runs and not block.file:
                with self._jobs(block), _failing(block.marker == "fails", rlserve.RLServeError):
                    exec(compile("\n" * block.line + self._with_url(code), page, "exec"), self.names)
        elif block.language == "sh" and not block.file:
            for line in (lines := commands(code)):
                _check_paths(line)
                if not runs:
                    _check_command(line)
                elif not line.startswith(_SET_UP):
                    with self._jobs(block):
                        status = self._run(line)
                    assert bool(status) == (block.marker == "fails" and line is lines[-1]), f"{line} gave {status}"

    def url(self):
        if not self.services.urls:
            self.services.launch(self.models("MODEL"))
        return self.services.urls[-1]

    def _with_url(self, code):
        named = re.findall(r"https?://[\w.:-]+", re.sub(r"(^|\s)# .*", "", code))
        assert set(named) <= {DEFAULT_URL}, f"{named} isn't the page's service: mark the block with `needs`"
        return code.replace(DEFAULT_URL, self.url()) if named else code

    @contextlib.contextmanager
    def _jobs(self, block):
        more = shlex.split(block.after("with") or "")

        def shortened(source, overrides=()):
            evaluation = ["evaluation.n=2"] if self.overrides and load_config(source, overrides).evaluation else []
            return load_config(source, [*overrides, *self.overrides, *evaluation, *more])

        def run_job(config, *rest, run=training.run_job):
            if isinstance(self.services, StandIn) and (config.ranks or 1) > 1 and not config.connect:
                # Its ranks are other processes, which would start a cluster.
                url = self.services.launch(config.model, **config.service_settings()).url
                config = config.model_copy(update={"connect": url, "service": {}})
            run(config, *rest)

        with pytest.MonkeyPatch.context() as patch:
            if "rlserve check" not in block.code:  # a plan is for the job at its real size
                patch.setattr(training_config, "load_config", shortened)
            patch.setattr(training, "load_config", shortened)
            patch.setattr(training, "run_job", run_job)
            yield

    def _run(self, line):
        line = self._with_url(line)
        if "$RLSERVE_URL" in line or re.match(r"rlserve (publish|status|generate(?!.*--lora \S*/))", line):
            self.url()
        with pytest.MonkeyPatch.context() as patch:
            if self.services.urls:
                patch.setenv("RLSERVE_URL", self.services.urls[-1])
            program, *words = map(os.path.expandvars, shlex.split(line, comments=True))
            if program == "rlserve":
                return self.services.serve(words) if words[0] == "serve" else cli.main(words)
            if program == "python" and words[0].endswith(".py"):
                patch.setattr(sys, "argv", words)
                patch.syspath_prepend(Path(words[0]).parent.absolute())
                Path(words[0]).write_text(self._with_url(Path(words[0]).read_text(encoding="utf-8")), encoding="utf-8")
                runpy.run_path(words[0], run_name="__main__")
                return 0
            if program == "cd":
                return self.patch.chdir(words[0])
            if program == "export":
                name = words[0].partition("=")[0]
                value = subprocess.check_output(["bash", "-c", f'{line}\nprintf %s "${name}"'], text=True)
                return self.patch.setenv(name, value)
            assert program in _HARMLESS, f"the tests don't run {program}: mark the block with `needs`"
            script = f'curl() {{ command curl --fail --silent --show-error --noproxy "*" "$@"; }}\n{line}'
            return subprocess.run(["bash", "-o", "pipefail", "-c", script], check=False).returncode

    def _check_yaml(self, code, marker):
        values, *_ = yaml.safe_load_all(code)
        if marker == "service settings":
            parse(ServeConfig, {"model": "any"} | values)
        elif marker == "training settings":
            load_config({"model": "any", "reward": "color:red", "steps": 1} | values)


def _failing(fails, error):
    return pytest.raises(error) if fails else contextlib.nullcontext()


def _check_names(code):
    """Whatever the code takes from rlserve exists."""
    for node in ast.walk(ast.parse(code)):
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        for name in names:
            if re.fullmatch(r"rlserve(\.\w+)+", name):
                try:
                    pkgutil.resolve_name(name)
                except ModuleNotFoundError as error:  # such as verl, in the environment without it
                    assert not error.name.startswith("rlserve"), name


def _check_paths(line):
    for path in re.findall(r"(?<![\w/.-])(?:configs|docker|examples|scripts)/[\w./-]*", line):
        assert (ROOT / path).exists() or Path(path).exists(), path
    for extras in re.findall(r"pip install.*\.\[([\w,]+)\]", line):
        declared = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
        assert set(extras.split(",")) <= set(declared)


def _check_command(line):
    """For a command that can't run here: its flags exist, and its settings are valid."""
    if not (found := re.search(rf"(?:^|\s)rlserve ((?:{'|'.join(cli._COMMANDS)})\b[^|&>]*)", line)):
        return
    words = shlex.split(found[1], comments=True)
    args, unknown = cli._parser().parse_known_args(words)
    assert not [each for each in unknown if each.startswith("-") or not hasattr(args, "overrides")], line
    files = [each for each in words if each.endswith(".yaml")]
    if "$" in found[1] or not all(map(os.path.exists, files)):  # the reader's own values, or the reader's own file
        return
    if words[0] == "serve":
        serve_settings(words)
    elif files and hasattr(args, "overrides"):
        load_config(files[0], [*args.overrides, *unknown])
