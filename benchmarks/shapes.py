"""Trains the shapes model with each algorithm on one service, and reports the reward on held-out prompts.

python -m benchmarks.shapes [ALGORITHM ...] --seeds 0 1 2 --shuffled
python -m benchmarks.shapes grpo one_step short_ending --race --seeds 0 1 2
python -m benchmarks.shapes --tune --seeds 11
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from matplotlib.figure import Figure

import rlserve
from rlserve.algorithms import ALGORITHMS
from rlserve.files import replacing
from rlserve.training import loop
from rlserve.training.config import TrainConfig, load_config
from rlserve.training.curriculum import Curriculum
from rlserve.training.rollouts import Evaluation
from tests.local import Local
from tests.training.local_service import LocalClient

SHAPES = Path(__file__).parents[1] / "examples" / "shapes"
RACE_REWARD = 0.65  # held out: three quarters of the way from the untrained model to where grpo.yaml ends
RACE_EVALUATE_EVERY = 5
RACE_SECONDS = 60
TRIAL_SECONDS = 8


class Curve(NamedTuple):
    algorithm: str
    shuffled: bool
    seed: int
    steps: list[int]
    rewards: list[float]
    seconds: float


@contextlib.contextmanager
def shuffled_advantages(seed: int = 0) -> Iterator[None]:
    """The control: each group's advantages go to its samples at random, so they say nothing of the reward."""
    compute = loop.update
    generator = torch.Generator().manual_seed(seed)

    def shuffled(algorithm: Any, optimizer: Any, batch: Any, advantages: torch.Tensor, *others: Any) -> Any:
        mixed = torch.stack([group[torch.randperm(len(group), generator=generator)] for group in advantages])
        return compute(algorithm, optimizer, batch, mixed, *others)

    with mock.patch.object(loop, "update", shuffled):
        yield


def run_name(algorithm: str, seed: int, shuffled: bool = False) -> str:
    return f"{algorithm}{'-shuffled' if shuffled else ''}-{seed}"


def run_job(client: rlserve.Client, algorithm: str, seed: int, shuffled: bool, folder: Path) -> Curve:
    """A job that has finished in `folder` is only read."""
    name = run_name(algorithm, seed, shuffled)
    overrides = [f"seed={seed}", f"name={name}", "service={}", f"connect={client.url}"]
    with (
        shuffled_advantages(seed) if shuffled else contextlib.nullcontext(),
        (folder / f"{name}.log").open("a") as log,
        contextlib.redirect_stdout(log),
    ):
        began = time.perf_counter()
        loop.train(load_config(SHAPES / f"{algorithm}.yaml", overrides), folder / name)
        seconds = time.perf_counter() - began
    records = [json.loads(line) for line in (folder / name / "evaluation.jsonl").read_text().splitlines()]
    steps, rewards = ([record[key] for record in records] for key in ("step", "reward"))
    return Curve(algorithm, shuffled, seed, steps, rewards, seconds)


class Progress(NamedTuple):
    reward: float  # held out
    seconds: float  # of CPU time in training steps
    steps: float


class _FinishedError(Exception):
    pass


def train_timed(engine: Local, config: Path, overrides: Sequence[str], limit: float, race: bool) -> list[Progress]:
    """Trains for `limit` CPU seconds and then evaluates. A race evaluates on the way too, and ends at RACE_REWARD.

    The engine is in this process, so its work counts. Loading and evaluations don't.
    """
    points: list[Progress] = []

    class TimedLoop(loop.TrainingLoop):
        seconds = 0.0
        began = 0.0

        def step(self, step: int) -> dict[str, Any]:
            self.began = time.process_time()
            metrics = super().step(step)
            self.seconds += time.process_time() - self.began
            return metrics

        def _evaluate(self, step: int) -> None:
            self.seconds += time.process_time() - self.began
            if self.seconds > limit or (race and step % RACE_EVALUATE_EVERY == 0):
                policy = self.weights.evaluated(step)
                metrics, _ = Evaluation(self.client, policy, self.curriculum, self.rewards, self.ranks).finish(1)
                points.append(Progress(metrics["reward"], self.seconds, step))
                if metrics["reward"] >= RACE_REWARD or self.seconds > limit:
                    raise _FinishedError
            self.began = time.process_time()

    # With `sleep`, an evaluation doesn't run beside the update, where its time couldn't be left out.
    endless = ["steps=100000", "checkpoint.every=100000", "evaluation.every=1", "sleep=true"]
    with (
        mock.patch.object(loop, "TrainingLoop", TimedLoop),
        mock.patch.object(loop, "open_service", lambda *_: contextlib.nullcontext(LocalClient(engine))),
        tempfile.TemporaryDirectory() as out,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_FinishedError),
    ):
        loop.train(load_config(config, [*overrides, *endless]), Path(out))
    return points


def at_race_reward(points: Sequence[Progress]) -> Progress:
    """On the line between the last two evaluations; or the last one, if the time ran out."""
    before, last = points[-2:]
    if last.reward < RACE_REWARD:
        return last
    share = (RACE_REWARD - before.reward) / (last.reward - before.reward)
    return Progress(*(first + share * (second - first) for first, second in zip(before, last, strict=True)))


@contextlib.contextmanager
def warm_engine() -> Iterator[Local]:
    """On one thread, after a short job that pays for imports and first calls."""
    torch.set_num_threads(1)
    config = load_config(SHAPES / "grpo.yaml")
    with Local(config.model, dtype=config.dtype, max_batch_size=config.service["max_batch_size"]) as engine:
        train_timed(engine, SHAPES / "grpo.yaml", ["rollout.groups=1", "evaluation.n=1"], 0.1, race=False)
        yield engine


def run_race(names: Sequence[str], seeds: Sequence[int]) -> None:
    """The configs take turns, so that a change in the machine's load falls on all of them."""
    print("| Config | Seed | Held-out reward | CPU seconds | Steps |\n|---|---|---|---|---|")
    with warm_engine() as engine:
        for seed, name in itertools.product(seeds, names):
            points = train_timed(engine, SHAPES / f"{name}.yaml", [f"seed={seed}"], RACE_SECONDS, race=True)
            reward, seconds, steps = at_race_reward(points)
            print(f"| {name} | {seed} | {reward:.2f} | {seconds:.1f} | {steps:.0f} |", flush=True)


def run_trials(seeds: Sequence[int]) -> None:
    """Prints trials.csv anew: each trial's held-out reward after TRIAL_SECONDS."""
    header, *trials = csv.reader((SHAPES / "trials.csv").read_text().splitlines())
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow([header[0], *(f"seed {seed}" for seed in seeds)])
    with warm_engine() as engine:
        for overrides, *_ in trials:
            jobs = ([f"seed={seed}", *overrides.split()] for seed in seeds)
            ends = [train_timed(engine, SHAPES / "grpo.yaml", job, TRIAL_SECONDS, race=False)[-1] for job in jobs]
            table.writerow([overrides, *(f"{end.reward:.3f}" for end in ends)])


def plot_curves(curves: list[Curve], path: Path) -> None:
    algorithms = list(dict.fromkeys(curve.algorithm for curve in curves))
    figure = Figure(figsize=(2.2 * len(algorithms) + 0.6, 2.6), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(algorithms), sharey=True, squeeze=False)[0]
    for algorithm, axes in zip(algorithms, panels, strict=True):
        for curve in curves:
            if curve.algorithm == algorithm:
                axes.plot(
                    curve.steps, curve.rewards, "--" if curve.shuffled else "-", color="0.6" if curve.shuffled else "C0"
                )
        axes.set(title=algorithm, xlabel="step", ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out reward")
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


def draw_prompts(client: rlserve.Client, config: TrainConfig, run: Path, path: Path) -> None:
    """Every third held-out prompt with its first six seeds, whatever they show."""
    options = next(Curriculum(config).evaluation())
    options |= {"prompts": options["prompts"][::3], "metadata": None, "n": 6, "seed": config.seed, "seeds": None}
    trained = client.publish("shown", run / ("weights" if config.full else "adapter"), full=bool(config.full))
    columns = {"Before": None, "After": trained}
    figure = Figure(figsize=(9.6, 0.58 * len(options["prompts"]) + 0.3), dpi=100, layout="constrained")
    panels = figure.subplots(len(options["prompts"]), 2, squeeze=False)
    for column, (title, lora) in enumerate(columns.items()):
        panels[0, column].set_title(title)
        for axes, group in zip(panels[:, column], client.rollout(lora=lora, **options).groups(), strict=True):
            framed = torch.nn.functional.pad(group.images, (1, 1, 0, 0), value=255)
            axes.imshow(torch.cat(list(framed), dim=2).permute(1, 2, 0), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
            if column == 0:
                axes.set_ylabel(group.prompts[0], rotation=0, ha="right", va="center")
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "algorithms", nargs="*", metavar="ALGORITHM", help=f"or a config's name; by default {', '.join(ALGORITHMS)}"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--shuffled", action="store_true", help="also run each seed with advantages shuffled")
    parser.add_argument("--in-process", action="store_true", help="sample on an engine in this process, without Ray")
    parser.add_argument("--out", type=Path, default=Path("runs/shapes"), help="finished runs in it aren't repeated")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--race", action="store_true", help=f"time each config to a held-out reward of {RACE_REWARD}")
    instead.add_argument("--tune", action="store_true", help="run the trials that the race's configs were chosen from")
    args = parser.parse_args()
    algorithms = args.algorithms or list(ALGORITHMS)
    if args.race:
        run_race(algorithms, args.seeds)
    elif args.tune:
        run_trials(args.seeds)
    else:
        run_on_service(algorithms, args)


@contextlib.contextmanager
def in_process(config: TrainConfig) -> Iterator[Any]:
    with (
        Local(config.model, dtype=config.dtype, max_batch_size=config.service["max_batch_size"]) as engine,
        mock.patch.object(loop, "open_service", lambda *_: contextlib.nullcontext(LocalClient(engine))),
    ):
        yield LocalClient(engine)


def run_on_service(algorithms: Sequence[str], args: argparse.Namespace) -> None:
    configs = [load_config(SHAPES / f"{algorithm}.yaml") for algorithm in algorithms]
    args.out.mkdir(parents=True, exist_ok=True)

    first = configs[0]
    curves, settings = [], {"dtype": first.dtype, **first.service}
    with in_process(first) if args.in_process else rlserve.launch(first.model, port=0, **settings) as client:
        print("| Algorithm | Advantages | Seed | Before | After | Gain | Seconds |\n|---|---|---|---|---|---|---|")
        for shuffled in (False, True) if args.shuffled else (False,):
            for algorithm in algorithms:
                for seed in args.seeds:
                    curves.append(curve := run_job(client, algorithm, seed, shuffled, args.out))
                    before, after = curve.rewards[0], curve.rewards[-1]
                    print(
                        f"| {algorithm} | {'shuffled' if shuffled else 'true'} | {seed} | {before:.2f} | {after:.2f} "
                        f"| {after - before:+.2f} | {curve.seconds:.0f} |",
                        flush=True,
                    )
        run = args.out / run_name(algorithms[0], args.seeds[0])
        draw_prompts(client, first, run, args.out / "shapes_before_after.png")
    plot_curves(curves, args.out / "shapes_curves.png")
    print(f"Pictures in {args.out}: shapes_curves.png, shapes_before_after.png")


if __name__ == "__main__":
    main()
