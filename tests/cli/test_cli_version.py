import re
from pathlib import Path

import pytest

from rlserve.cli import main


def test_the_version_is_the_packages(capsys):
    [version] = re.findall(r'^version = "(.*)"', (Path(__file__).parents[2] / "pyproject.toml").read_text(), re.M)
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert (stopped.value.code, capsys.readouterr().out) == (0, f"rlserve {version}\n")
