"""Contenders take turns, so that whatever else the machine does falls on all of them alike."""

import statistics
import time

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


def agree(what, difference, bound):
    if not difference <= bound:
        raise SystemExit(f"{what} differ by {difference:g}, more than {bound:g}: the timings mean nothing")
