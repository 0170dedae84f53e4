"""What shared noise and draft steps cost in quality: how they rank a group's samples, and how much a job learns.

python -m benchmarks.drafts ranks [--cifar]
python -m benchmarks.drafts learning --seeds 32
"""

import argparse
import contextlib
import json
import math
import statistics
from pathlib import Path
from unittest import mock

import torch

from benchmarks.shapes import SHAPES
from rlserve import user_code
from rlserve.config import Draft
from rlserve.rewards import load_reward
from rlserve.training import loop
from rlserve.training.config import load_config
from tests.local import Local
from tests.training.local_service import LocalClient

N = 8
# Whether each recipe shares its noise, and its draft.
RECIPES = {
    "separate": (False, None),
    "shared": (True, None),
    "stride2": (True, Draft(stride=2)),
    "stride2-guided2": (True, Draft(stride=2, guided_steps=2)),
    "stride2-guided1": (True, Draft(stride=2, guided_steps=1)),
    "stride3": (True, Draft(stride=3)),
    "stride3-guided1": (True, Draft(stride=3, guided_steps=1)),
}
_STUDENT_95 = {4: 3.182, 8: 2.365, 12: 2.201, 16: 2.131, 32: 2.040}  # by the number of seeds


def use(engine, recipe):
    """Gives the recipe's options for a rollout."""
    same_noise, draft = RECIPES[recipe]
    engine.config = engine.config.model_copy(update={"draft": draft or Draft()})
    return {"same_noise": same_noise, "draft": draft is not None}


def rank_correlation(first, second):
    """Spearman's, of the ranks within groups of N, pooled over the groups. Ties get their mean rank."""

    def ranks(values):
        groups = values.double().view(-1, N)
        return (groups[:, :, None] - groups[:, None]).sign().sum(dim=2).flatten()

    return float(torch.cosine_similarity(ranks(first), ranks(second), dim=0))


def shapes_case():
    def scorer(name):
        rows = [scene._asdict() for scene in scenes for _ in range(N)]
        return lambda images: torch.as_tensor(user_code.find(f"{SHAPES}/pictures.py:{name}")(images, [], rows))

    scenes = user_code.find(f"{SHAPES}/pictures.py:SCENES")
    rollout = load_config(SHAPES / "draft.yaml").rollout
    options = rollout.model_dump(include={"window", "guidance_scale", "max_sequence_length"})
    rewards = {name: scorer(name) for name in ("follows_prompt", "in_blue")}
    return SHAPES / "model", [scene.prompt for scene in scenes], options, rewards


def cifar_case():
    def scorer(spec):
        return lambda images: load_reward(spec)(images, [""] * len(images))

    rewards = {spec: scorer(spec) for spec in ("compressibility", "color:red")}
    return "google/ddpm-cifar10-32", list("abcd"), {"window": [2, 3]}, rewards


def run_ranks(args):
    """Shared noise is compared with separate noise, and each draft with shared noise, on the same seeds."""
    model, prompts, options, rewards = cifar_case() if args.cifar else shapes_case()
    scores = {}
    print("| Recipe | Reward | Mean | Rank correlation |\n|---|---|---|---|")
    with Local(model, max_batch_size=8 if args.cifar else 64) as engine:
        for recipe, (_, draft) in RECIPES.items():
            if args.cifar and draft and draft.guided_steps is not None:
                continue
            images = engine.rollout(prompts, n=N, seed=0, steps=10, **options, **use(engine, recipe)).images
            for name, reward in rewards.items():
                own = scores[recipe, name] = reward(images)
                correlation = rank_correlation(own, scores["shared" if draft else "separate", name])
                print(f"| {recipe} | {name} | {own.mean():.3f} | {correlation:.2f} |", flush=True)


def held_out_rewards(engine, recipe, seed, folder):
    """Before and after. A job that has finished in `folder` is only read."""
    options = [f"rollout.{name}={value}" for name, value in use(engine, recipe).items()]
    out = folder / f"{recipe}-{seed}"
    with (
        mock.patch.object(loop, "open_service", lambda *_: contextlib.nullcontext(LocalClient(engine))),
        out.with_suffix(".log").open("a") as log,
        contextlib.redirect_stdout(log),
    ):
        loop.train(load_config(SHAPES / "draft.yaml", [f"seed={seed}", "grid.images=1", *options]), out)
    first, *_, last = (json.loads(line)["reward"] for line in (out / "evaluation.jsonl").read_text().splitlines())
    return first, last


def interval(values):
    half = _STUDENT_95[len(values)] * statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.fmean(values):+.3f} ± {half:.3f}"


def run_learning(args):
    args.out.mkdir(parents=True, exist_ok=True)
    gains = {recipe: [] for recipe in args.recipes}
    with Local(SHAPES / "model", max_batch_size=64) as engine:
        for seed in range(args.seeds):
            for recipe, own in gains.items():
                before, after = held_out_rewards(engine, recipe, seed, args.out)
                own.append(after - before)
                print(f"seed {seed}, {recipe}: {before:.3f} to {after:.3f}", flush=True)
    print("| Recipe | Gain, with its 95% interval | Minus shared noise's, paired by seed |\n|---|---|---|")
    for recipe, own in gains.items():
        differences = [one - other for one, other in zip(own, gains.get("shared", own), strict=True)]
        print(f"| {recipe} | {interval(own)} | {interval(differences)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["ranks", "learning"])
    parser.add_argument("--cifar", action="store_true", help="rank google/ddpm-cifar10-32's samples instead")
    parser.add_argument("--seeds", type=int, choices=list(_STUDENT_95), default=32)
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--out", type=Path, default=Path("runs/drafts"), help="finished runs in it aren't repeated")
    args = parser.parse_args()
    (run_ranks if args.what == "ranks" else run_learning)(args)


if __name__ == "__main__":
    main()
