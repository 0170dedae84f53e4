"""An edit reward that reads its input image: the edit should brighten it, and change nothing else."""

import numpy as np
import torch


def brighter(images, prompts, input_images):
    size = images.shape[-1], images.shape[-2]
    sources = torch.from_numpy(np.stack([own[0].resize(size) for own in input_images])).permute(0, 3, 1, 2)
    change = (images.float() - sources.float()).flatten(1) / 255
    gain, damage = change.mean(dim=1), change.std(dim=1)
    return {"reward": gain - damage, "gain": gain, "damage": damage}
