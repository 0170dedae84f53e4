"""What an adapter is, and how it sits on a model."""

from rlserve.lora.adapter import Adapter
from rlserve.lora.manager import DiffusionLoRAManager
from rlserve.lora.request import LoRARequest

__all__ = ["Adapter", "DiffusionLoRAManager", "LoRARequest"]
