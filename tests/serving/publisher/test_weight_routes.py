"""Full weights as curl sends them, and what the ingress checks of our own client's buckets."""

import pytest
import torch
from safetensors.torch import save

from rlserve.protocol.uploads import bucket_head, describe_buckets
from rlserve.weights.value import Bucket, lay_out, layout_bytes
from tests.serving.publisher.conftest import holds_only

UPLOAD = f"/v1/uploads/{'0' * 32}"


def shards(state):
    pairs = list(state.items())
    return [("weights", (f"{i}.safetensors", save(dict(pairs[i::3])))) for i in range(3)]


def bucket(name="proj_out.bias", dtype="float32", shape=(16,), value=1.0):
    layout = lay_out([(name, dtype, shape)])
    buffer = torch.empty(layout_bytes(layout), dtype=torch.uint8)
    layout[0][1].view(buffer).fill_(value)
    return Bucket.of(layout, buffer)


def body(one):
    return bucket_head(one.spec) + one.buffer.numpy().tobytes()


def refusal(reply):
    return f"{reply.status_code} {reply.json()['error']['message']}"


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"max_adapter_bytes": 1024, "max_body_bytes": 4096}])
def test_shards_give_the_clients_digest_whatever_the_limits_for_adapters(served, call, tuned):
    form = {"full": "true", "durable": "false", "step": 3}
    record = call("POST", "/v1/adapters/a", files=shards(tuned[0].state), data=form).json()
    assert (record["full"], record["durable"], record["step"]) == (True, False, 3)
    client = served.connect(http=True)
    assert client.publish("b", tuned[0].model, full=True).digest == record["digest"]
    assert client.publish("c", tuned[1].model, full=True).version == 1
    assert tuned[0].is_served(client, "a")


@pytest.mark.slow
def test_missing_tensors_must_be_frozen(served, call, tuned):
    part = shards({name: each for name, each in tuned[0].state.items() if not name.startswith(("proj_out", "norm_"))})

    def publish(**form):
        return call("POST", "/v1/adapters/a", files=part, data={"full": "true"} | form)

    for form in ({}, {"frozen": "false"}, {"frozen": "proj_out"}):
        assert "tensors are missing" in refusal(publish(**form))
    holds_only(served.connect(), 0)
    for frozen in ("true", "proj_out, norm_*", ["proj_out", "norm_out"]):
        assert publish(frozen=frozen).json()["version"] == 1


def test_fields_that_dont_go_together_are_refused(call, tuned):
    files = shards(tuned[0].state)
    for more, form, message in [
        ([], {}, "only with full=true"),
        ([], {"frozen": "true"}, "frozen is for full weights"),
        ([], {"full": "true", "partial": "true"}, "partial is for an adapter"),
        ([("config", ("config.json", b"{}"))], {"full": "true"}, "config is for an adapter"),
        (files[:1], {"full": "true"}, "twice"),
        ([("weights", ("x.safetensors", b"not tensors"))], {"full": "true"}, "x.safetensors"),
    ]:
        reply = call("POST", "/v1/adapters/a", files=files + more, data=form)
        assert reply.status_code == 400 and message in refusal(reply)


def test_a_bucket_is_checked_before_the_publisher_sees_it(served, call):
    good = bucket()
    call("PUT", UPLOAD, params={"nbytes": 0})
    assert call("POST", f"{UPLOAD}/claims/{good.spec.digest}", params={"nbytes": 64}).json() == {"needed": True}
    for content, message in [
        (body(good)[:-1] + b"\0", "400 a bucket doesn't have the digest"),
        (body(good)[:-1], "400 the body ends before"),
        (body(good) + b"\0", "400 the body goes on"),
        (b"\xff" * 100, "400 the body doesn't begin"),
        (body(good).replace(b"float32", b"float33"), "400 weights are one of"),
        (body(good).replace(b"[16]", b"[-1]"), "400 the description of the buckets can't be read"),
        (body(bucket(value=torch.inf)), "400 the weights hold NaN or infinite"),
        (body(bucket(shape=(4, 4))), "400 the weights don't fit"),
        (body(bucket(name="absent")), "400 the weights don't fit"),
        (bytes(4 << 20), "413 the body is too large"),
    ]:
        assert refusal(call("POST", f"{UPLOAD}/buckets", content=content)).startswith(message)
    assert not served.publisher._resident.pool._buckets
    assert call("POST", f"{UPLOAD}/buckets", content=body(good)).status_code == 200


def test_buckets_that_make_no_version_together_are_refused(call):
    def publish(*buckets):
        files = {"buckets": describe_buckets(each.spec for each in buckets)}
        return refusal(call("POST", "/v1/adapters/a/buckets", files=files, data={"options": "{}", "full": "true"}))

    assert "service's dtypes" in publish(bucket(dtype="float16"))
    assert "proj_out.bias twice" in publish(bucket(), bucket(value=2))
    assert "can't be read" in publish()
    assert publish(bucket()).startswith("410")  # it was never sent
    files = {"buckets": describe_buckets([bucket().spec])}
    reply = call("POST", "/v1/adapters/a/buckets", files=files, data={"options": "{}"})
    assert refusal(reply).startswith("400 an adapter needs its branches")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"api_key": "full", "generate_key": "limited"}])
def test_the_key_that_only_generates_neither_sends_nor_fetches_weights(call):
    for method, path in [
        ("PUT", UPLOAD),
        ("DELETE", UPLOAD),
        *(("POST", f"{UPLOAD}/{end}") for end in ("renew", "buckets", f"claims/{'0' * 32}")),
        *(("POST", f"/v1/adapters/a{end}") for end in ("", "/buckets", "/republish")),
        *(("GET", f"/v1/adapters/a/{end}") for end in ("files", "file")),
    ]:
        statuses = [
            call(method, path, headers={"Authorization": f"Bearer {key}"}).status_code
            for key in ("x", "limited", "full")
        ]
        assert statuses[:2] == [401, 403] and statuses[2] in (200, 400, 410), path
