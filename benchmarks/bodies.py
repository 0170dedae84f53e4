"""What refusing a hostile body costs the ingress and Serve's proxy, and how long /health waits meanwhile."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import ray
from ray import serve

import rlserve
from benchmarks.hostile import BODIES, PLANNED
from rlserve.config import MiB, ServeConfig
from tests import toys
from tests.service import replicas


def proxy_process():
    [proxy] = serve.context._get_global_client().get_serve_details()["proxies"].values()
    actor = ray.get_actor(proxy["actor_name"], "serve")
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: psutil.Process().pid)))


@contextlib.contextmanager
def repeating(*actions):
    """Calls each action again and again on a thread of its own, and gives a list of results for each."""
    stop = threading.Event()
    results = [[] for _ in actions]

    def repeat(action, found):
        found.append(action())
        while not stop.wait(0.01):
            found.append(action())

    with ThreadPoolExecutor(len(actions)) as pool:
        futures = [pool.submit(repeat, *pair) for pair in zip(actions, results, strict=True)]
        try:
            yield results
        finally:
            stop.set()
        for future in futures:
            future.result()


def measure(name, content, http, ingress, proxy):
    def health():
        began = time.perf_counter()
        http.get("/health").raise_for_status()
        waited = time.perf_counter() - began
        time.sleep(0.1)
        return waited

    def memory():
        return ingress.memory_info().rss, proxy.memory_info().rss

    before, cpu = memory(), sum(ingress.cpu_times()[:2])
    with repeating(health, memory) as (waits, sizes):
        began = time.perf_counter()
        reply = http.post("/v1/rollouts", content=content, headers={"content-type": "application/json"})
        seconds = time.perf_counter() - began
        cpu = sum(ingress.cpu_times()[:2]) - cpu
    if reply.status_code not in (400, 404, 413):
        raise SystemExit(f"{name} got a {reply.status_code}: {reply.text[:200]}")
    grown = [(max(size[i] for size in sizes) - before[i]) / MiB for i in (0, 1)]
    figures = f"{seconds:7.2f}{cpu:7.2f}{max(waits):9.2f}{grown[0]:9.0f}{grown[1]:7.0f}"
    print(f"  {name:<22}{reply.status_code}{figures}", flush=True)


def run(folder, args):
    toys.save("sd3", folder)
    with (
        rlserve.launch(folder, port=0, threads=1, gpus_per_replica=0) as client,
        httpx.Client(base_url=client.url, timeout=300, trust_env=False) as http,
    ):
        ingress, proxy = psutil.Process(replicas("rlserve", "Ingress")[0]["pid"]), proxy_process()
        print("  Seconds to the refusal, of the ingress's CPU, and of the longest /health; then MiB of peak growth")
        for size in (10**6, ServeConfig.model_fields["max_body_bytes"].default):
            print(f"  {f'{size:,} bytes':<25}{'reply':>7}{'CPU':>7}{'/health':>9}{'ingress':>9}{'proxy':>7}")
            for name, build in BODIES.items():
                measure(name, build(size), http, ingress, proxy)
        print("  Of other sizes")
        for name, body in PLANNED.items():
            measure(name, body, http, ingress, proxy)
        measure("400 MiB in chunks", (b" " * MiB for _ in range(400)), http, ingress, proxy)
        print(f"  The ingress ends at {ingress.memory_info().rss / MiB:.0f} MiB")
