"""Contenders take turns, so that whatever else the machine does falls on all of them alike."""

import re
import statistics
import time
from functools import cache
from pathlib import Path

import torch


def timed(work):
    def synchronised():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    began = synchronised()
    work()
    return synchronised() - began


def in_turns(contenders, rounds, warm_up=1, pause=0.0):
    """Each contender takes the round's number, and gives the seconds that count."""
    seconds = {name: [] for name in contenders}
    for number in range(warm_up + rounds):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            time.sleep(pause)  # lets the one before finish what it does in the background
            seconds[name].append(contenders[name](number))
    return {name: values[warm_up:] for name, values in seconds.items()}


def compare(seconds, above, below, target=""):
    """Prints the median of the rounds' ratios, and their quartiles."""
    ratios = [one / other for one, other in zip(seconds[above], seconds[below], strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    times = " / ".join(f"{1000 * statistics.median(seconds[name]):.1f}" for name in (above, below))
    line = f"  {above} / {below}: {middle:.3f} ({low:.3f} to {high:.3f}; {times} ms)"
    print(line + (f", target {target}" if target else ""), flush=True)


@cache
def peak_flops(device, dtype):
    """The best of ten large matrix products, which is below the maker's figure and within a program's reach."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(timed(lambda: matrix @ matrix) for _ in range(10))


def print_share(seconds, flops, device, dtype):
    """`flops` has the work that each contender really does in a round."""
    peak = peak_flops(device, dtype)
    shares = (f"{name} {count / statistics.median(seconds[name]) / peak:.0%}" for name, count in flops.items())
    print(f"  share of the peak of {peak / 1e12:.3g} TFLOP/s:", ", ".join(shares), flush=True)


def process_bytes(field):
    """This process's resident memory on Linux: "VmRSS" is the present figure, and "VmHWM" the peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def agree(what, difference, bound):
    if not difference <= bound:
        raise SystemExit(f"{what} differ by {difference:g}, more than {bound:g}: the timings mean nothing")
