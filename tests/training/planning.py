"""Helpers for tests of the memory plan, and of the turns that follow it."""

import torch

from rlserve.training import loop, turns
from rlserve.training.curriculum import Curriculum
from rlserve.training.memory import Planner
from rlserve.training.preflight import check_job
from rlserve.training.sharding import own_rows
from tests.training.local_service import LocalClient

NOTHING_CACHED = {"prompt_cache_bytes": 0, "max_batch_size": 4}  # the default cache would dwarf a toy


def checked(config):
    curriculum = Curriculum(config)
    check_job(config, curriculum, 1, {})
    return curriculum


def planner(config):
    return Planner(config, checked(config), None)


def total(sizes, holder):
    return sum(size for name, size in sizes.items() if name.startswith(holder))


def storage_bytes(tensors):
    return sum(each.nbytes() for each in {own_rows(tensor).untyped_storage() for tensor in tensors})


def taking_turns(layout, sizes_file, patch):
    """A fault for `several.train`: the job has this layout, and notes what the trainer holds at each rollout."""
    patch.setattr(loop, "choose_layout", lambda *_: (layout, None))
    storages, start, stream = [], turns.Turns.sampling, LocalClient.stream

    def sampling(self):
        tensors = turns.trainer_tensors(self._algorithm, self._optimizer)
        storages[:] = {own_rows(each).untyped_storage() for each in tensors if each.ndim}
        sizes = sum(each.nbytes() for each in storages)
        patch.setattr(LocalClient, "stream", lambda *args, **options: note(sizes) or stream(*args, **options))
        return start(self)

    def note(before):
        if torch.distributed.get_rank() == 0:
            with sizes_file.open("a") as file:
                print(before, sum(each.nbytes() for each in storages), file=file)

    patch.setattr(turns.Turns, "sampling", sampling)
