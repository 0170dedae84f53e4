"""The engine's peak memory for a rollout, against the bytes of its reply."""

import threading

import psutil

from tests import toys
from tests.local import Local

OPTIONS = {"height": 64, "width": 64, "steps": 5, "window": [1, 2], "max_sequence_length": 16}


def peak_during(work):
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            seen.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    result = work()
    done.set()
    watcher.join()
    return result, max(*seen, process.memory_info().rss) - seen[0]


def run(folder, args):
    with Local(toys.save("sd3", folder, in_channels=16, out_channels=16)) as local:
        for _ in range(2):  # so that one batch's working memory is there already
            local.rollout("warm", n=8, **OPTIONS)
        kept = []
        for count in (64, 640):
            prompts = [f"{count} {i}" for i in range(count // 8)]
            batch, peak = peak_during(lambda prompts=prompts: local.rollout(prompts, n=8, **OPTIONS))
            kept.append(batch)
            text = sum({id(t): t.nbytes for each in batch.conditioning for t in each.values()}.values())
            reply = text + sum(each.nbytes for each in (batch.states, batch.final_latents, batch.images))
            print(f"  {count} samples: peak +{peak / 1e6:.1f} MB, reply {reply / 1e6:.1f} MB, text {text / 1e6:.2f} MB")
