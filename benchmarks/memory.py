"""Peak memory: for a rollout against the bytes of its reply, and over many versions against its caches."""

import threading
from functools import partial

import psutil

from benchmarks import models
from rlserve.lora.formats import read_adapter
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


def churn(folder, versions=100):
    model = models.with_lora(toys.pipeline("sd3", in_channels=16, out_channels=16).transformer, rank=4096)
    size, prompt_bytes = read_adapter(model).nbytes, 4 << 20
    options = OPTIONS | {"steps": 1, "window": [], "max_sequence_length": 256, "images": False}
    with Local(folder, max_cpu_loras=4, prompt_cache_bytes=prompt_bytes) as local:

        def work(count):
            for version in range(count):
                models.nudge(model)
                local.rollout([f"{count} {version} {i}" for i in range(4)], lora=model, **options)

        work(1)  # so that one batch's working memory is there already
        peak = peak_during(lambda: work(versions))[1]
        # Cached and spare adapters, the stacked copies of their A's, and prompts.
        caches = (4 + 2) * size + 4 * size // 2 + prompt_bytes
    print(f"  {versions} versions of {size / 1e6:.1f} MB: peak +{peak / 1e6:.1f} MB, caches {caches / 1e6:.1f} MB")


def videos(folder):
    """Ten times the samples should take ten times the memory, and ten times the unrecorded steps none more."""
    options = {"height": 64, "width": 64, "frames": 17, "window": [1, 2], "guidance_scale": 1.0}
    with Local(toys.save("wan", folder / "wan"), max_batch_size=4) as local:
        rollout = partial(local.rollout, n=8, max_sequence_length=16, **options)
        kept = []
        # Decoding comes last: it leaves free memory in the heap, which would hide the latents.
        for decode, sizes in ((False, [(128, 4), (1280, 4), (128, 40)]), (True, [(16, 4), (160, 4)])):
            rollout(["warm", "up"], steps=4, images=decode)  # so that one batch's working memory is there already
            for count, steps in sizes:
                prompts = [f"{count} {steps} {i}" for i in range(count // 8)]
                batch, peak = peak_during(partial(rollout, prompts, steps=steps, images=decode))
                kept.append(batch)
                reply = batch.states.nbytes + batch.final_latents.nbytes + (batch.videos.nbytes if decode else 0)
                what = f"{count} {'videos' if decode else 'undecoded videos'} of {steps} steps"
                print(f"  {what}: peak +{peak / 1e6:.1f} MB, reply {reply / 1e6:.1f} MB")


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
    churn(folder)
    videos(folder)
