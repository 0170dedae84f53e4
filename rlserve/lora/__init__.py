"""What an adapter is, and how it sits on a model."""

from rlserve.lora.manager import DiffusionLoRAManager, LoRARequest
from rlserve.weights.value import Adapter

__all__ = ["Adapter", "DiffusionLoRAManager", "LoRARequest"]
