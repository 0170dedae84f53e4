def weight(images, prompts, metadata=None):
    return [float(row.get("weight", -1)) for row in metadata]


def parts(images, prompts, metadata):
    weights = weight(images, prompts, metadata)
    return {"odd": [10 * each if each % 2 else None for each in weights], "reward": weights}


def group(images, prompts, input_images):
    assert len(set(prompts)) == 1
    widths = [sum(each.width for each in own) for own in input_images]
    return {"reward": [len(images)] * len(images), "place": list(range(len(images))), "width": widths}
