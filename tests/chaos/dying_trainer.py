"""A trainer that publishes full weights, and is killed halfway through its next publish.

Its arguments are the cluster's address, the application's name, a file with the weights, and the size of a bucket.
"""

import os
import signal
import sys

from safetensors.torch import load_file

import rlserve
from rlserve.weights import packing


def half_of(weights):
    for place, (key, tensor) in enumerate(weights.items()):
        if place > len(weights) // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        yield key, tensor + 1


def main(address, application, path, bucket_bytes):
    packing.BUCKET_BYTES = int(bucket_bytes)
    weights = load_file(path)
    client = rlserve.connect(address, name=application)
    client.publish("orphan", weights, full=True)
    client.publish("orphan", half_of(weights), full=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
