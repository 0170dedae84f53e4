def redness(solution_image, **_):
    """For uint8 [..., 3, H, W]."""
    means = solution_image.float().mean(dim=(-1, -2)) / 255
    return (means[..., 0] - means[..., 1:].mean(dim=-1)).tolist()
