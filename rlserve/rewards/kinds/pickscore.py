"""`pickscore` and `pickscore:MODEL`: a CLIP model that was tuned on people's preferences."""

import torch

from rlserve.rewards.kinds.clip import ClipScore

_MODEL = "yuvalkirstain/PickScore_v1"
_PROCESSOR = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"


def load(argument: str, device: torch.device | str) -> ClipScore:
    return ClipScore(argument or _MODEL, processor=argument or _PROCESSOR, divisor=26, device=device)
