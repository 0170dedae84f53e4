"""Files and live models to an `Adapter`, and back."""

from rlserve.lora.formats.export import export_adapter
from rlserve.lora.formats.locations import adapter_files, file_signature
from rlserve.lora.formats.options import MAX_CONFIG_BYTES
from rlserve.lora.formats.packing import host_buffer
from rlserve.lora.formats.peft_folder import CONFIG_NAME, WEIGHTS_NAME, peft_files, write_peft
from rlserve.lora.formats.read import MAX_BYTES, read_adapter, read_path, read_upload

__all__ = [
    "CONFIG_NAME",
    "MAX_BYTES",
    "MAX_CONFIG_BYTES",
    "WEIGHTS_NAME",
    "adapter_files",
    "export_adapter",
    "file_signature",
    "host_buffer",
    "peft_files",
    "read_adapter",
    "read_path",
    "read_upload",
    "write_peft",
]
