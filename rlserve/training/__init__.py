"""The trainer's side: `score` and `check_parity` for any trainer, and `rlserve train`, which starts in `loop.py`."""
