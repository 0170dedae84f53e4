"""What an evaluation wrote to its folder."""

import json


def records(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
