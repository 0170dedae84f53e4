"""A rollout with a served reward that waits as long as sampling takes, against sampling alone."""

import statistics
import time
from functools import partial

import rlserve
from benchmarks.measure import agree, compare, in_turns, timed
from tests import toys

PROMPTS, N = 32, 8


def brightness(images):
    return images.double().mean(dim=(1, 2, 3)).float()


def wait(images, prompts, metadata):
    """It takes no CPU, like a reward on a GPU of its own or behind a URL."""
    time.sleep(sum(row["seconds"] for row in metadata))
    return brightness(images)


def run(folder, args):
    toys.save("sd3", folder)
    with rlserve.launch(folder, port=0, rewards={"wait": f"{__name__}:wait"}) as client:

        def sample(number, salt, **options):
            prompts = [f"a fox {number} {salt} {i}" for i in range(PROMPTS)]  # new ones, so that no cache carries over
            return client.rollout(prompts, n=N, seed=0, steps=10, window=[2, 3], max_sequence_length=16, **options)

        alone = statistics.median([timed(partial(sample, number, "first")) for number in range(3)])
        metadata = [{"seconds": alone / (PROMPTS * N)}] * PROMPTS

        def with_rewards(number):
            batch = sample(number, "served", metadata=metadata, rewards=["wait"])
            agree("the scores", (batch.rewards["wait"] - brightness(batch.images)).abs().max(), 0)

        calls = {"with rewards": with_rewards, "sampling alone": partial(sample, salt="alone")}
        contenders = {name: lambda number, c=call: timed(partial(c, number)) for name, call in calls.items()}
        seconds = in_turns(contenders, args.rounds, warm_up=0)
        print(f"  the reward waits {1000 * alone:.0f} ms in each rollout of {PROMPTS} × {N} samples")
        compare(seconds, "with rewards", "sampling alone", "≤ 1.25")
