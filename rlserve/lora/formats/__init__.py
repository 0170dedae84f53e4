"""Files and live models to an `Adapter`, and back. The names imported here are the package's interface."""

# ruff: noqa: F401
from rlserve.lora.formats.export import add_diffusers_files, export_adapter
from rlserve.lora.formats.locations import adapter_files, file_signature
from rlserve.lora.formats.options import MAX_CONFIG_BYTES
from rlserve.lora.formats.peft_folder import CONFIG_NAME, WEIGHTS_NAME, peft_files, write_peft
from rlserve.lora.formats.read import read_adapter, read_upload
