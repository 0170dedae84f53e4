"""Adapters on vLLM's packed and sharded layers match PEFT on the unpacked model."""

from __future__ import annotations

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.importorskip("vllm")


@pytest.mark.parametrize("world", [1, 2])
def test_packed_layers_match_peft(world, tmp_path):
    logs = [tmp_path / f"rank{rank}.log" for rank in range(world)]
    with ExitStack() as stack:
        ranks = []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.vllm.rank", str(rank), str(world), str(tmp_path / "store")]
            output = stack.enter_context(log.open("w"))
            ranks.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=output, stderr=output))
            stack.callback(ranks[-1].kill)
        codes = [process.wait(300) for process in ranks]
    assert codes == [0] * world, "\n".join(log.read_text() for log in logs)
