"""Whatever is sent over HTTP costs time and memory in proportion. The routes run here without Ray."""

import asyncio
import base64
import gc
import json
import re
import resource
import sys
import threading
import tracemalloc
from typing import Annotated

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from benchmarks.hostile import BODIES, filled
from rlserve.config import MiB, ServeConfig, parse
from rlserve.diffusion.request import RolloutRequest
from rlserve.errors import BusyError, InvalidRequestError, TooLargeError
from rlserve.protocol.credentials import RETRY_HEADER
from rlserve.serving.http import bodies, routes
from tests.diffusion.plans import plan
from tests.serving.http.planner import JSON, Planner
from tests.tiers import some_in_ci

LIMITS = ServeConfig(model="toy")


@pytest.fixture(scope="module")
def planner():
    planner = Planner()
    assert planner.post(json={"prompts": "a"}).status_code == 429
    return planner


def unbounded(schema, definitions, where):
    """The places in a JSON schema that take a value of any size."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        return [place for each in alternatives for place in unbounded(each, definitions, where)]
    is_file = "contentMediaType" in schema or schema.get("format") == "binary"
    if "enum" in schema or "const" in schema or is_file:
        return []
    inner = dict(schema.get("properties", {}))
    inner |= {key: schema[key] for key in ("items", "additionalProperties") if schema.get(key)}
    bounded = {
        "string": "maxLength" in schema or re.fullmatch(r"\^\[.*\]\{\d+\}\$", schema.get("pattern", "")),
        "integer": "minimum" in schema and ("maximum" in schema or "exclusiveMaximum" in schema),
        "array": "maxItems" in schema,
        "object": "maxProperties" in schema or "properties" in schema,
        **dict.fromkeys(["number", "boolean", "null"], True),
    }.get(schema.get("type"))
    found = [place for key, each in inner.items() for place in unbounded(each, definitions, f"{where}.{key}")]
    return found if bounded else [where, *found]


def all_routes(router):
    for route in router.routes:
        if hasattr(route, "original_router"):
            yield from all_routes(route.original_router)
        elif hasattr(route, "dependant"):
            yield route


@pytest.mark.slow
def test_every_list_dict_string_and_integer_of_every_route_has_a_bound(planner):
    api = planner.app.openapi()
    schemas = {}
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            parts = {each["name"]: each for each in operation.get("parameters", [])}
            parts |= operation.get("requestBody", {}).get("content", {})
            schemas |= {f"{method} {path} {name}": part["schema"] for name, part in parts.items()}
    for route in all_routes(planner.app):  # the page leaves out the headers that only our client sends
        for header in route.dependant.header_params:
            kind = Annotated[(header.field_info.annotation, "", *header.field_info.metadata)]
            schemas[f"{route.path} {header.alias}"] = TypeAdapter(kind).json_schema()
    assert {"post /v1/adapters/{name} multipart/form-data", f"/v1/rollouts {RETRY_HEADER}"} <= schemas.keys()
    definitions = api["components"]["schemas"]
    assert [place for where, schema in schemas.items() for place in unbounded(schema, definitions, where)] == []


@pytest.mark.parametrize("field", RolloutRequest.model_fields)
def test_a_list_of_wrong_entries_makes_one_problem(field):
    dicts = [[{"t5": [None] * 1000}] * 3, [dict.fromkeys(range(1000))]]
    if field == "metadata":  # for which those are right
        dicts = [[{"x": [float("nan")] * 1000}] * 3]
    for value in ([None] * 1000, [[None] * 1000] * 3, *dicts):
        with pytest.raises(ValidationError) as caught:
            RolloutRequest.model_validate({field: value})
        assert caught.value.error_count() == 1


def test_python_values_are_bounded_too():
    circular = []
    circular.append(circular)
    with pytest.raises(InvalidRequestError, match="prompts"):
        parse(RolloutRequest, {"prompts": circular})
    for values in ({"seeds": range(10**30)}, {"prompts": [[]] * 2_000_000}, {"prompts": "a" * 2_000_000}):
        with pytest.raises(TooLargeError, match="at most 1048576"):
            parse(RolloutRequest, values)


def refuse_under_a_cap(planner, body, cap):
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        reply = planner.post(content=body, headers=JSON)
        bodies._parsing.submit(int).result()  # until it runs again, that thread holds its last result
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert reply.status_code in (400, 413), reply.text[:500]
    assert len(reply.content) < 5000
    assert peak < cap
    assert left < 2 * len(body) + MiB  # without the garbage collector's help


# Tracing makes those with many small objects slow.
_TRACED_SLOWLY = ("lists of lists", "lists of floats", "wrong windows")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in _TRACED_SLOWLY else name for name in BODIES]
)
def test_a_hostile_megabyte_is_refused_under_a_cap_on_memory(planner, name):
    refuse_under_a_cap(planner, BODIES[name](10**6), 24 * MiB)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["empty lists", "deep nesting"])
def test_too_much_structure_at_the_body_limit_is_refused_before_it_is_built(planner, name):
    refuse_under_a_cap(planner, BODIES[name](LIMITS.max_body_bytes), 3 * LIMITS.max_body_bytes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere RLIMIT_DATA leaves mapped memory out")
@pytest.mark.parametrize("name", some_in_ci(BODIES, "lists of lists"))  # at 1 MB, CI sends every body
def test_a_hostile_body_at_the_limit_is_refused_under_a_cap_on_memory(planner, name):
    body = BODIES[name](LIMITS.max_body_bytes)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 16 * len(body), before[1]))
    try:
        reply = planner.post(content=body, headers=JSON)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert reply.status_code in (400, 413), reply.text[:500]


def test_health_answers_while_a_large_body_is_parsed(planner, monkeypatch):
    parsing, answered = threading.Event(), threading.Event()
    read_object = bodies.read_object

    def paused(*args):
        parsing.set()
        assert answered.wait(60)
        return read_object(*args)

    async def main():
        body = BODIES["empty lists"](10**6)
        refusal = asyncio.create_task(planner.send("POST", "/v1/rollouts", content=body, headers=JSON))
        await asyncio.to_thread(parsing.wait, 60)
        health = await planner.send("GET", "/health")
        answered.set()
        return health, await refusal

    monkeypatch.setattr(bodies, "read_object", paused)
    health, refusal = asyncio.run(main())
    assert (health.status_code, refusal.status_code) == (200, 413)
    assert "max_samples" in refusal.text


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, 4])
def test_the_largest_requests_within_the_limits_pass(indent):
    planner = Planner(max_samples=256)
    by_encoder = [{"clip": [i, 1], "clip_2": [i, 2], "t5": [i, 3]} for i in range(256)]
    seeds = list(range(256))
    wide = {"prompts": by_encoder, "negative_prompt": by_encoder, "seeds": seeds, "noise_seeds": seeds}
    for body in (wide | {"window": [[0, 1]] * 256}, {"prompts": [[2**31 - 1] * 32768, "😀" * 32768]}):
        assert planner.post(content=json.dumps(body, indent=indent), headers=JSON).status_code == 429
        assert [sample.group.inputs.prompt for sample in planner.plan.samples] == body["prompts"]


@pytest.mark.slow
def test_genevals_metadata_passes_for_the_most_prompts(planner):
    row = {
        "tag": "position",
        "include": [
            {"class": "dog", "count": 1, "color": "red"},
            {"class": "bench", "count": 1, "color": "blue", "position": ["right of", 0]},
        ],
        "exclude": [{"class": "dog", "count": 2}],
        "prompt": "a photo of a blue bench right of a red dog",
    }
    count = LIMITS.max_samples
    body = {"prompts": [row["prompt"]] * count, "metadata": [row] * count, "height": 16, "width": 16}
    assert planner.post(json=body).status_code == 429
    assert [sample.group.metadata for sample in planner.plan.samples] == body["metadata"]


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a[]{}",\\é😀', max_size=5)
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=60)
@given(_VALUES, st.sampled_from([None, 2, 80]), st.integers(0, 40), st.sampled_from(["", *'[]{},":-e ']))
def test_the_bounded_reader_agrees_with_json_on_whole_and_damaged_text(value, indent, at, inserted):
    from rlserve.serving.http.bodies import read_object

    text = json.dumps({"key": value}, indent=indent, ensure_ascii=False)
    body = (text[:at] + inserted + text[at:]).encode()
    try:
        expected = json.loads(body)
    except json.JSONDecodeError as error:
        with pytest.raises(InvalidRequestError, match=f"isn't JSON.* at character {error.pos}$"):
            read_object(body, LIMITS)
    else:
        assert read_object(body, LIMITS) == expected


WEIGHTS = {"weights": b"x"}
MANY_LATENTS = {"shape": [70_000, 1], "data": base64.b64encode(bytes(280_000)).decode()}
FORM = {"content-type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(
    ("path", "options", "status", "message"),
    [
        (
            "/v1/rollouts",
            {"json": {"prompts": "a", "height": int("8" * 3000), "width": int("8" * 3000)}},
            400,
            "height",
        ),
        ("/v1/rollouts", {"json": {"prompts": "a", "height": int("8" * 3000)}}, 400, "height"),
        ("/v1/images/generations", {"json": {"prompt": "a", "size": "8x" + "8" * 3000}}, 400, "height"),
        ("/v1/rollouts", {"content": '{"seeds": [%s]}' % ("1," * 99 + "9" * 5000), "headers": JSON}, 400, "digits"),
        ("/v1/rollouts", {"content": '{"seed": 1, "seed": 2}', "headers": JSON}, 400, "seed is given twice"),
        ("/v1/rollouts", {"content": b'{"\xff": 1}', "headers": JSON}, 400, "UTF-8"),
        ("/v1/rollouts", {"content": '{"\\ud800": 1}', "headers": JSON}, 400, ""),
        ("/v1/rollouts", {"json": []}, 400, "JSON object"),
        ("/v1/rollouts", {"json": {"k" * 4000: 1}}, 400, "unknown setting"),
        ("/v1/rollouts", {"json": {"prompts": "a", "window": [1] * 30_000}}, 400, "distinct steps"),
        ("/v1/rollouts", {"json": {"prompts": "a" * 40_000}}, 413, "max_prompt_length"),
        ("/v1/rollouts", {"json": {}, "headers": {"x-request-id": "a" * 70_000}}, 413, "headers"),
        ("/v1/rollouts?seed=1", {"json": {"prompts": "a"}}, 400, "seed: unknown query parameter"),
        ("/v1/rollouts?api-version=1", {"json": {"prompts": "a"}}, 429, "planned"),
        ("/v1/rollouts", {"json": {"prompts": "a" * 40_000, "input_images": [["a"]]}}, 413, "a string is 40,000"),
        ("/v1/rollouts", {"json": {"prompts": "a", "metadata": {"latents": "a" * 40_000}}}, 413, "a string is"),
        ("/v1/rollouts", {"json": {"prompts": "a", "input_images": [[0] * 30_000]}}, 400, "30000 images"),
        ("/v1/rollouts", {"json": {"prompts": "a", "latents": MANY_LATENTS}}, 400, "up to 65,536 latents"),
        ("/v1/rollouts", {"json": {"latents": {"shape": [10**3000, 1], "data": ""}}}, 400, "latents: shape"),
        ("/v1/rollouts", {"json": {"latents": {"shape": [1, 1], "data": None}}}, 400, "latents: data"),
        ("/v1/rollouts", {"json": {"latents": {"shape": [1, 2], "data": "AAAAAA=="}}}, 400, "4 bytes"),
        ("/v1/rollouts", {"json": {"latents": {"shape": [1, 1], "data": "AADAfw=="}}}, 400, "NaN"),
        ("/v1/rollouts", {"json": {"prompts": "a", "branches": [2**62] * 4}}, 400, "branches"),
        ("/v1/rollouts", {"json": {"prompts": "a", "branches": [9] * 4}}, 413, "max_samples"),
        ("/v1/rollouts", {"json": {"prompts": "a", "sigmas": [0.5] * 2000}}, 400, "between 1 and 1000"),
        ("/v1/images/edits", {"files": [("image", b"x")] * 65}, 400, "Too many files"),
        ("/v1/images/edits", {"files": {"image": b"x"}, "data": {"prompt": ["a", "b"]}}, 400, "prompt is given twice"),
        ("/v1/images/edits", {"files": {"prompt": b"a"}}, 400, "prompt: Input should be a valid string"),
        ("/v1/images/edits", {"data": {"lora": '{"name"'}}, 400, "lora isn't JSON"),
        ("/v1/images/edits", {"data": {"lora": "a", "lora[scale]": 1}}, 400, "lora is given twice"),
        ("/v1/images/edits", {"content": "x"}, 400, "multipart/form-data"),
        ("/v1/images/edits", {"content": "x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ("/v1/videos/sync", {"content": "prompt=%ff", "headers": FORM}, 400, "UTF-8"),
        ("/v1/videos/sync", {"content": "a=b&" * 100, "headers": FORM}, 400, "at most 64 fields"),
        ("/v1/videos/sync", {"data": {"prompt": "%" * 100_000}}, 413, "send multipart/form-data"),
        ("/v1/sleep?timout=1", {}, 400, "did you mean timeout?"),
        ("/v1/adapters/a?if_version=0", {"files": WEIGHTS}, 400, "unknown query parameter"),
        ("/v1/adapters/a", {"files": WEIGHTS, "data": {"if_verison": 0}}, 400, "did you mean if_version?"),
        ("/v1/adapters/a", {"files": WEIGHTS, "data": {"step": [1, 2]}}, 400, "step is given twice"),
        ("/v1/adapters/a", {"files": WEIGHTS, "data": {"if_version": "9" * 3000}}, 400, "if_version"),
        ("/v1/adapters/a", {"files": WEIGHTS, "data": {"step": [1] * 500}}, 400, "Too many fields"),
        ("/v1/adapters/a", {"data": {"weights": "x"}}, 400, "multipart"),
    ],
)
def test_a_refusal_is_short_and_names_the_cause(planner, path, options, status, message):
    reply = planner.post(path, **options)
    assert reply.status_code == status, reply.text[:500]
    assert message in reply.json()["error"]["message"]
    assert len(reply.content) < 5000


def test_too_many_entries_in_input_images_are_refused_while_they_are_read(planner):
    reply = planner.post(content=filled(MiB, b'{"input_images":[[', b'"",', b'""]]}'), headers=JSON)
    assert reply.status_code == 413 and "more entries than any request needs" in reply.text


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/images/edits", "/v1/videos/sync"])
def test_a_form_has_the_limit_of_a_body_and_not_that_of_an_adapter(path):
    reply = Planner(max_body_bytes=1000).post(path, files={"image": bytes(1000)})
    assert reply.status_code == 413 and "max_body_bytes is 1,000. Send fewer or smaller" in reply.text


@pytest.mark.slow
def test_a_chunked_body_is_read_no_further_than_the_limit():
    sent = []

    async def chunks():
        for _ in range(400):
            sent.append(MiB)
            yield b" " * MiB

    assert Planner(max_body_bytes=2 * MiB).post(content=chunks(), headers=JSON).status_code == 413
    assert sum(sent) == 3 * MiB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/v1/rollouts", "application/json"),
        ("/v1/adapters/a", "multipart/form-data; boundary=b"),
        ("/v1/images/edits", "multipart/form-data; boundary=b"),
    ],
)
def test_a_body_that_is_never_finished_ends_at_a_deadline(path, kind):
    async def stalled():
        yield b"--b\r\n"
        await asyncio.Event().wait()

    sending = Planner(request_timeout=0.05).send("POST", path, content=stalled(), headers={"content-type": kind})
    reply = asyncio.run(asyncio.wait_for(sending, 10))
    assert (reply.status_code, reply.headers["connection"]) == (504, "close")
    assert "unfinished" in reply.json()["error"]["message"]


@pytest.mark.slow
def test_unread_replies_stop_keeping_others_out_at_a_deadline():
    planner = Planner(max_queued_bytes=32 * MiB, request_timeout=0.5)
    planner.app.get("/large")(lambda: routes.Response(bytes(8 * 10**6)))
    another = plan(height=1024, width=1024, n=2)
    scope = {"type": "http", "method": "GET", "path": "/large", "query_string": b"", "headers": []}

    async def main():
        sent = asyncio.Queue()
        body = [{"type": "http.request"}] * 3

        async def never_read():
            return body.pop() if body else await asyncio.Event().wait()

        replies = asyncio.gather(*(planner.app(dict(scope), never_read, sent.put) for _ in range(3)))
        for _ in range(9):  # each reply's headers, body and end
            await sent.get()
        with pytest.raises(BusyError), planner.admission.admit(another):
            pass
        await asyncio.wait_for(replies, 10)
        with planner.admission.admit(another):
            assert planner.admission.queued["bytes"] == another.nbytes

    asyncio.run(main())
