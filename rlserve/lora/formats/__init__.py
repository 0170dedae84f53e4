"""Files and live models to an `Adapter`, and back."""

from rlserve.lora.formats.read import (
    MAX_BYTES,
    adapter_files,
    peft_files,
    read_adapter,
    read_path,
    read_upload,
    write_peft,
)

__all__ = ["MAX_BYTES", "adapter_files", "peft_files", "read_adapter", "read_path", "read_upload", "write_peft"]
