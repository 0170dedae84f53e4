"""`scripts/gpu-check`, as far as a machine without a GPU can show."""

import os
import subprocess
import sys

import psutil
import pytest

from benchmarks import gpu_check

SCRIPT = gpu_check.ROOT / "scripts/gpu-check"


def script(folder, *arguments, **environment):
    environment = os.environ | {"PYTHON": sys.executable, **environment}
    return subprocess.run([SCRIPT, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    result = script(tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and "needs an NVIDIA GPU" in line
    with pytest.raises(SystemExit, match="finds none"):
        gpu_check.main(["--report", str(tmp_path / "report.md")])
    assert not (tmp_path / "report.md").exists()


def test_the_report_tells_the_outcomes_apart_and_keeps_what_each_part_printed():
    parts = {"passed": "print('a')", "failed": "1 / 0", "passed, on a slower path": "print('FALLBACK: b')"}
    results = [gpu_check.run_part(f"part {i}", ["-c", code], 60) for i, code in enumerate(parts.values())]
    assert [each.outcome for each in results] == list(parts)
    report = gpu_check.render(["a machine"], results)
    assert all(text in report for text in ("- a machine", "| part 1 | failed |", "ZeroDivisionError", "FALLBACK: b"))


@pytest.mark.slow
def test_a_part_that_runs_out_of_time_is_ended_with_its_children():
    code = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid); child.wait()"
    for limit in (0.5, 5, 50):  # until Python had the time to start
        if (result := gpu_check.run_part("slow", ["-c", code], limit)).output:
            break
    assert result.outcome == "ran out of time"
    children = [each for each in psutil.process_iter() if each.pid == int(result.output)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, 1)[1])


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.timeout(2400)
def test_on_a_toy_it_writes_every_row(tmp_path):
    result = script(tmp_path, "--cpu", "--minutes", "25", "--step-minutes", "10")
    report = (tmp_path / "gpu-check.md").read_text()
    print(report)
    assert result.returncode == 0 and "slower path" not in report
    for row in ("trainer / compile:", "compiled trainer / compile:", "trainer / deterministic and compile:"):
        assert row in report
    assert "62 rows, against 130" in report and "share of the peak" in report and "float32: 0.0e+00 by 2" in report
    for row in (" / separate:", " / shared:", " / draft:", "shared / draft:", "384 forward and 64 backward rows"):
        assert row in report
