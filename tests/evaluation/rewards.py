def weight(images, prompts, metadata=None):
    return [float(row.get("weight", -1)) for row in metadata]


def parts(images, prompts, metadata):
    weights = weight(images, prompts, metadata)
    return {"odd": [10 * each if each % 2 else None for each in weights], "reward": weights}
