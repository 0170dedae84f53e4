"""Photos and small requests for the toy model that edits."""

from tests.toys.case import picture

PHOTOS = [picture(0, 12, 20), picture(1, 12, 20)]
SMALL = {"input_size": "keep", "max_sequence_length": 16}
FORM = {"prompt": "a", "seed": 0, "size": "16x16", "num_inference_steps": 2, **SMALL}
