"""Helpers for tests of the memory plan, and of the turns that follow it."""

import contextlib

from rlserve.training import loop, turns
from rlserve.training.curriculum import Curriculum
from rlserve.training.memory import Layout, Planner
from rlserve.training.preflight import check_job
from rlserve.training.sharding import own_rows
from tests.training import several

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
    """A fault for `several.train`: it sets the layout, and notes the trainer's bytes before and after it leaves."""
    patch.setattr(loop, "choose_layout", lambda *_: (layout, None))
    sampling = turns.Turns.sampling

    @contextlib.contextmanager
    def noting(self):
        tensors = turns.trainer_tensors(self._algorithm, self._optimizer)
        storages = {own_rows(each).untyped_storage() for each in tensors if each.ndim}  # without AdamW's counters
        before = sum(each.nbytes() for each in storages)
        with sampling(self):
            if self._ranks.first:
                # On a CPU, a publish shows a buffer to NumPy, after which torch can't resize it.
                left = sum(each.nbytes() for each in storages if each.resizable())
                sizes_file.write_text(f"{before} {left}")
            yield

    patch.setattr(turns.Turns, "sampling", noting)


def failing_away(sizes_file, patch):
    """A fault for `several.train`: the second rank's reward fails while the trainer has left the device."""
    taking_turns(Layout(shards=True, sleeps=True, leaves=True), sizes_file, patch)
    several.fail_in_step_2("reward", 1, patch)
