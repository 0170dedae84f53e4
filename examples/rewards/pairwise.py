"""A group reward: each image's share of wins against the other images of its prompt, as in Pref-GRPO."""

import torch


def redness(images, prompts):
    """It stands in for a preference model, and is the held-out reward, since a group's mean win rate is always 0.5."""
    red, green, blue = (images.float().mean(dim=(2, 3)) / 255).unbind(dim=1)
    return red - (green + blue) / 2


def win_rate(images, prompts):
    scores = redness(images, prompts)
    wins = (torch.sign(scores[:, None] - scores[None, :]) + 1) / 2  # [N, N], with 0.5 for a tie
    wins.fill_diagonal_(0)
    return {"reward": wins.sum(dim=1) / (len(images) - 1), "redness": scores}
