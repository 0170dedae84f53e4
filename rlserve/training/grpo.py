"""`train` under its earlier import path. The loop is in `loop.py`, and GRPO's loss in `algorithms/grpo.py`."""

from rlserve.training.loop import train

__all__ = ["train"]
