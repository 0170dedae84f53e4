"""Full weights, from wherever they are, as a stream of named tensors."""

# ruff: noqa: F401
from rlserve.lora.formats.full.sources import can_read_again, named_tensors, uploaded_tensors, weight_files
