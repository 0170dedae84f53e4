from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlserve.client.connection import take_travels
from rlserve.errors import InvalidRequestError
from rlserve.protocol.credentials import TRAVEL_HEADER, read_travels, travel_headers
from rlserve.protocol.messages import ShareReply, ShareSummary
from rlserve.protocol.replies import WORK
from rlserve.serving.dispatch.dispatcher import TimedReply
from rlserve.serving.page.record import request_phases


def timed(replica, seconds, answered_at):
    return TimedReply(ShareReply(None, ShareSummary(replica, seconds, {})), answered_at)


SECONDS = st.floats(0, 100)
ANY_SHARE = st.builds(timed, st.sampled_from("abc"), st.dictionaries(st.sampled_from(WORK), SECONDS), SECONDS)
TICKS = st.integers(0, 6)
# Some shares that a replica runs in one batch: the wait before it, encode, denoise, and each share's decode and reward.
BATCH = st.tuples(TICKS, TICKS, st.integers(1, 6), st.lists(st.tuples(TICKS, TICKS), min_size=1, max_size=3))


def phases(**seconds):
    return dict.fromkeys(("queue", *WORK), 0) | seconds


@given(st.lists(ANY_SHARE, max_size=8), SECONDS, SECONDS)
def test_phases_are_never_negative_and_add_up_whatever_the_replicas_say(shares, began, seconds):
    found = request_phases(shares, began, began + seconds)
    assert list(found) == ["queue", *WORK] and min(found.values()) >= 0
    assert sum(found.values()) == pytest.approx(seconds, abs=1e-9)


@given(st.lists(BATCH, min_size=1, max_size=5), st.randoms())
def test_phases_are_what_a_replica_did_at_each_tick(batches, random):
    """Its model runs one batch after another, while earlier ones are decoded and rewarded."""
    model, decoding, rewarding, shares = [], set(), set(), []
    for wait, encode, denoise, tails in batches:
        model += [None] * wait + ["encode"] * encode + ["denoise"] * denoise
        for decode, reward in tails:
            decoded = len(model) + decode
            decoding.update(range(len(model), decoded))
            rewarding.update(range(decoded, decoded + reward))
            seconds = {"encode": encode, "denoise": denoise, "decode": decode, "reward": reward}
            shares.append(timed("a", seconds, decoded + reward))
    ended = max(share.answered_at for share in shares)
    expected = phases()
    for tick in range(ended):
        otherwise = "decode" if tick in decoding else "reward" if tick in rewarding else "queue"
        expected[(tick < len(model) and model[tick]) or otherwise] += 1
    random.shuffle(shares)
    assert request_phases(shares, 0, ended) == expected


def test_a_wait_isnt_hidden_by_shares_that_were_batched_together():
    shares = [timed("a", {"denoise": 10}, 15)] * 2
    assert request_phases(shares, 0, 15) == phases(queue=5, denoise=10)


def test_a_replica_that_joins_for_the_last_share_doesnt_make_the_rest_a_wait():
    shares = [timed("a", {"denoise": 4}, end) for end in (4, 8)] + [timed("new", {"denoise": 2}, 9)]
    assert request_phases(shares, 0, 9) == phases(queue=1, denoise=8)


@given(st.lists(st.floats(0, 1e9), max_size=200))
def test_each_travel_reaches_the_service_once(travels):
    unreported, arrived = deque(travels), []
    while headers := travel_headers(take_travels(unreported)):
        arrived += read_travels(headers)
    assert arrived == pytest.approx(travels, abs=1e-6)


@pytest.mark.parametrize("text", ["", "nan", "-1", "0.5", "1,", "9" * 400, "²", ",".join("1" * 65)])
def test_a_bad_travel_header_is_refused(text):
    with pytest.raises(InvalidRequestError, match=TRAVEL_HEADER):
        read_travels({TRAVEL_HEADER: text})
