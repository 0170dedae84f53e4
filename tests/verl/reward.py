def redness(solution_image, **_):
    """For uint8 [..., 3, H, W]."""
    means = solution_image.float().mean(dim=(-1, -2)) / 255
    return (means[..., 0] - means[..., 1:].mean(dim=-1)).tolist()


def video_redness(images, prompts):
    """For the service. It fails on anything but the 9 frames that verl-omni makes when asked for 8."""
    assert images.shape[1:3] == (9, 3)
    return [sum(frames) / len(frames) for frames in redness(images)]


def prompt_length(images, prompts, metadata):
    """For the service."""
    assert all(row["data_source"] == "toy" for row in metadata)
    return [len(prompt) for prompt in prompts]


def win_rate(images, prompts, metadata):
    """The example's group reward. It fails unless the call holds four different images of one row of the data."""
    from examples.rewards import pairwise

    assert len(images) == len(images.unique(dim=0)) == 4 and len({row["row"] for row in metadata}) == 1
    return pairwise.win_rate(images, prompts)
