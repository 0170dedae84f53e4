"""`to_dataproto` on batches whose samples aren't plain rows."""

import pytest
import torch

from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl import to_dataproto
from tests import toys
from tests.local import Local
from tests.toys.case import picture

pytest.importorskip("verl")
SMALL = {"height": 16, "width": 16, "steps": 4, "window": [1, 2], "max_sequence_length": 8, "input_size": "keep"}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with Local(toys.save("kontext", tmp_path_factory.mktemp("kontext"))) as local:
        yield local


def test_each_leaf_of_a_tree_has_its_own_chain_of_latents(local):
    batch = local.rollout("a", branches=[2, 2], **SMALL)
    chain = to_dataproto(batch).batch["all_latents"]
    assert torch.equal(chain[:, :-1], batch.latents) and torch.equal(chain[:, 1:], batch.next_latents)


@pytest.mark.parametrize("first", [[], [picture(1, 8, 16)]])
def test_an_input_image_is_never_dropped(local, first):
    batch = local.rollout(["a", "b"], input_images=[first, [picture(0, 16, 16)]], **SMALL)
    with pytest.raises(InvalidRequestError, match="differ in number or size"):
        to_dataproto(batch)
    _, edit = batch.groups()
    assert torch.equal(to_dataproto(edit).batch["image_latents_0"][0], batch.conditioning[1]["image_latents_0"])
