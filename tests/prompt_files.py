from rlserve.prompts import read_rows


def read_prompts(path):
    return [row["prompt"] for row in read_rows(path)]
