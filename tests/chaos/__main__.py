"""Publishes and mixed traffic while the service's own processes are killed, from a seed."""

import argparse
import os
import tempfile

import torch

import rlserve
from rlserve.serving.launch.cluster import private
from tests import toys
from tests.chaos import Chaos


def main():
    torch.set_num_threads(1)  # the replicas need the cores
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    for name, default in {"seed": 0, "publishes": 1000, "images": 3000, "kills": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--parallel", default={}, help="such as weights=2; the further ranks are then killed too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, private(dashboard=False, object_store_memory=100 << 20):
        model, state = toys.save("sd3", os.path.join(folder, "model")), os.path.join(folder, "state")
        settings = {"replicas": 2, "port": 0, "state_dir": state, "lease_seconds": 20, "rewards": {"red": "color:red"}}
        with rlserve.launch(model, parallel=args.parallel, **settings) as client:
            chaos = Chaos(client, "rlserve", args.seed, lambda line: print(line, flush=True), sharded=True)
            found = chaos.run(args.publishes, args.images, args.kills)
    print("nothing was wrong, stale, lost or leaked", *(f"{key}: {value}" for key, value in found.items()), sep="\n")
    if found["spilled bytes"] or found["memory at the end, MB"] > 1.05 * found["memory after warm-up, MB"]:
        raise SystemExit("but objects spilled, or memory grew by more than 5%")


if __name__ == "__main__":
    main()
