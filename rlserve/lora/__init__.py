"""LoRA adapters: reading and writing them, and running them on a model."""

from rlserve.lora.adapter import Adapter
from rlserve.lora.manager import DiffusionLoRAManager, LoRARequest

__all__ = ["Adapter", "DiffusionLoRAManager", "LoRARequest"]
