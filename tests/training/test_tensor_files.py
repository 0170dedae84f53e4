"""Reading a checkpoint's files."""

import torch
from safetensors.torch import save_file

from rlserve.training import tensor_files


def test_a_file_that_is_too_large_to_map_at_once_gives_each_tensor_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_MAPPED_BYTES", 100)
    saved = {f"tensor{size}": torch.arange(float(size)) for size in (0, 1, 7, 24, 25, 26, 300)}
    save_file(saved, path := tmp_path / "tensors.safetensors")
    read = list(tensor_files.read_tensors([path]))
    assert len(read) == len(saved)
    torch.testing.assert_close(dict(read), saved, rtol=0, atol=0)
