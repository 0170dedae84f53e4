import argparse
import importlib.util
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

LOCAL = ["branch", "memory", "engine", "parallel", "trainer_memory"]
ON_REQUEST = ["compiled", "full_sync", "many_deltas", "step"]  # each takes minutes
SERVED = ["sync", "rollout", "rewards", "http", "overload", "dispatch", "bodies", *ON_REQUEST]
RECIPES = ["separate", "shared", "draft"]  # of step


def main():
    parser = argparse.ArgumentParser("scripts/bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(LOCAL + SERVED)}")
    parser.add_argument("--rounds", type=int, default=5, help="quick measurements take a multiple of this")
    parser.add_argument("--omni-python", metavar="PATH", help="a Python that has vLLM-Omni, if this one doesn't")
    parser.add_argument("--model", help="for engine: a checkpoint, in place of random weights")
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes for the larger benchmarks, only to see that they run"
    )
    parser.add_argument(
        "--verl-python", metavar="PATH", help="for full_sync: a Python that has verl; by default .venv-verl's"
    )
    step = parser.add_argument_group("for step")
    step.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default float32, and on a GPU bfloat16")
    step.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES, help="those of rlserve's to run")
    step.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an override of rlserve's job, such as service.compile=true; it may be repeated",
    )
    step.add_argument(
        "--no-ray",
        action="store_true",
        default=importlib.util.find_spec("ray") is None,
        help="sample from an engine in the trainer's process, as when Ray is missing",
    )
    args = parser.parse_args()
    if "step" in args.names and args.rounds < 2:
        parser.error("step needs at least 2 rounds, for its quartiles")
    if unknown := set(args.names) - {*LOCAL, *SERVED}:
        parser.error(f"no benchmark is named {unknown.pop()}")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch

    gpu = torch.cuda.is_available()
    names = args.names or (
        ["branch", "engine"] if gpu else ["branch", "memory", *(each for each in SERVED if each not in ON_REQUEST)]
    )
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if gpu else f'{os.cpu_count()} CPU cores'}")
    with ExitStack() as stack:
        folder, cluster = Path(stack.enter_context(tempfile.TemporaryDirectory())), False
        for name in sorted(names, key=lambda name: name in SERVED):
            if name in SERVED and not cluster and not (name == "step" and args.no_ray):
                from ray import serve

                from rlserve.serving.launch.cluster import private
                from tests.service import free_port

                stack.enter_context(private(dashboard=False))
                serve.start(
                    "HeadOnly", {"host": "127.0.0.1", "port": free_port()}, logging_config={"log_level": "ERROR"}
                )
                cluster = True
            print(f"\n{name}", flush=True)
            importlib.import_module(f"benchmarks.{name}").run(folder / name, args)


main()
