def weight(images, prompts, metadata=None):
    return [float(row.get("weight", -1)) for row in metadata]
