"""Runs the main CUDA tests and the benchmarks at real size, within time limits, and writes one report."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parent.parent
TESTS_SHARE = 0.35  # of the time limit
# Each is a process of its own, and they run side by side.
TESTS = {
    "The engine and the LoRA manager": ["tests/engine/test_cuda.py", "tests/lora/test_runtime.py"],
    "CUDA graphs": ["tests/engine/test_graphs.py", "tests/gpu/test_failures.py"],
    "Every family": ["tests/gpu/test_families.py"],
    "Compiled blocks": ["tests/engine/test_compiled.py", "-k", "test_sd3_is_exact"],
    "Exact log-probs": ["tests/diffusion/test_conformance.py", "-k", "after_training and bfloat16"],
}
WITH_RAY = {"The service": ["tests/serving/test_cuda.py"]}
ON_A_CPU = {"CUDA graphs, simulated on the CPU": ["tests/engine/test_graphs.py", "-k", "survives and lora"]}


class Result(NamedTuple):
    title: str
    outcome: str
    seconds: float
    output: str


def run_part(title, arguments, limit):
    """Runs Python with these arguments. A part that runs out of time keeps what it had printed."""
    print(f"{title} ...", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen([sys.executable, "-u", *arguments], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            outcome = "failed" if process.wait(max(limit, 0.1)) else "passed"
        except psutil.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            end(process)
        output.seek(0)
        text = output.read()
    if outcome == "passed" and "FALLBACK" in text:
        outcome = "passed, on a slower path"
    return Result(title, outcome, time.monotonic() - began, text)


def end(process):
    """With its children, such as a test's Ray cluster."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def describe_machine(gpu):
    import torch

    versions = []
    for name in ("torch", "triton", "diffusers", "transformers", "peft", "ray"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    device = "No GPU: a toy model on the CPU, whose timings mean nothing"
    if gpu:
        found = torch.cuda.get_device_properties(0)
        device = f"{found.name} with {found.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return [device, f"{os.cpu_count()} CPU cores, Python {platform.python_version()}", ", ".join(versions)]


def render(facts, results):
    lines = ["# rlserve's GPU check", "", *(f"- {fact}" for fact in facts), ""]
    lines += ["| Part | Outcome | Seconds |", "|---|---|---|"]
    lines += [f"| {each.title} | {each.outcome} | {each.seconds:.0f} |" for each in results]
    for each in reversed(results):
        lines += ["", f"## {each.title}", "", "```", *each.output.strip().splitlines()[-300:], "```"]
    return "\n".join(lines) + "\n"


def main(argv=None):
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--model", help="a diffusers folder or Hugging Face id; by default, random weights")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="where to write the report")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit; raise it for a large checkpoint")
    parser.add_argument(
        "--step-minutes", type=float, default=6, help="further time for whole training steps; 0 leaves them out"
    )
    parser.add_argument("--no-ray", action="store_true", help="leave out the service, as when Ray is missing")
    parser.add_argument("--cpu", action="store_true", help="try this script without a GPU, on a toy model")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    if args.report.is_dir() or not os.access(args.report.absolute().parent, os.W_OK):
        parser.error(f"can't write the report to {args.report}")
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    from rlserve.files import write_file

    if not (args.cpu or torch.cuda.is_available()):
        raise SystemExit(
            f"gpu-check needs a GPU, and torch {torch.__version__} finds none. Set PYTHON to one whose torch has CUDA, "
            "or pass --cpu to try the script on a toy model."
        )
    with_ray = not (args.no_ray or args.cpu) and importlib.util.find_spec("ray") is not None
    tests = ON_A_CPU if args.cpu else TESTS | (WITH_RAY if with_ray else {})
    facts = describe_machine(not args.cpu)
    facts += [
        f"Model: {args.model or 'random weights'}",
        f"The service's tests, on Ray: {'run' if with_ray else 'left out'}",
    ]

    def run_tests(title):
        marks = "cuda and not not_in_ci and not extras"
        return run_part(title, ["-m", "pytest", "-q", "--tb=short", "-m", marks, *tests[title]], limit)

    limit = 60 * args.minutes * TESTS_SHARE
    with ThreadPoolExecutor(len(tests)) as pool:
        results = list(pool.map(run_tests, tests))
    benchmark = ["-m", "benchmarks", "engine", "--rounds", "2", *["--toy"] * args.cpu]
    if args.model:
        benchmark += ["--model", str(Path(args.model).absolute()) if Path(args.model).exists() else args.model]
    results.append(run_part("The benchmark", benchmark, deadline - time.monotonic()))
    if args.step_minutes > 0:
        step = ["-m", "benchmarks", "step", "--rounds", "3", *["--toy"] * args.cpu, *["--no-ray"] * (not with_ray)]
        results.append(run_part("Whole training steps, on random weights", step, 60 * args.step_minutes))

    write_file(args.report, render(facts, results).encode())
    print("", *(f"{each.title}: {each.outcome}" for each in results), f"The report is in {args.report}.", sep="\n")
    return int(not all(each.outcome.startswith("passed") for each in results))


if __name__ == "__main__":
    sys.exit(main())
