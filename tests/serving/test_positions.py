"""Each sample knows its prompt's place in the request, over Ray and over HTTP."""

import pytest

from rlserve import Batch
from tests.service import QUICK


@pytest.fixture
def policy(client, references, name):
    return client.publish(name, references[0].model)


def test_positions_are_the_same_in_a_rollout_and_a_stream(policy):
    # Nothing but its position tells the last group from the first. Two replicas split the middle one.
    prompts, options = ["a", "b", "a"], QUICK | {"seeds": [1, 2, 3, 4, 1, 2]}
    whole = policy.rollout(prompts, **options)
    assert whole.positions.tolist() == [0, 0, 1, 1, 2, 2]
    streamed = Batch.concat(sorted(policy.stream(prompts, **options), key=lambda group: group.positions[0]))
    for field in ("positions", "prompt_index", "seeds"):
        assert getattr(streamed, field).tolist() == getattr(whole, field).tolist()
    assert (streamed.prompts, streamed.group_ids) == (prompts, whole.group_ids)
