"""The HTTP client against a small server that plays the service, or a proxy in front of it."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlserve
from rlserve import errors
from rlserve.cli import main
from rlserve.config import ServeConfig
from rlserve.diffusion.plan import make_plan
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Settings
from rlserve.engine.jobs import Job, SharedLatent
from rlserve.protocol.replies import PROTOCOL
from tests.diffusion.plans import PROFILE
from tests.local import to_bytes
from tests.serving.in_process import TABLE, adapter

RECORD = {"name": "policy", "version": 3, "digest": adapter(1).digest, "step": 5, "unchanged": False, "full": False}
INFO = {"name": "toy", "model": "toy", "session": "", "table": TABLE.to_json(), "group_rewards": []}
INFO |= {"request_timeout": 20, "max_adapter_bytes": 1 << 20, "profile": {}, "protocol": PROTOCOL}


def answer(kind, body, stamp):
    """A batch of zeros, from the service's own plan and the engine's own bookkeeping."""
    lora = body.pop("lora")
    del body["timeout"]
    scale = (lora or {}).get("scale")
    plan = make_plan(kind(**body), PROFILE, ServeConfig(model="toy"))
    settings = Settings(**vars(plan.sampling), lora_scale=1.0 if scale is None else scale)
    job = Job(plan, settings, (), Schedule([0.0] * settings.steps), {})
    job.conditioning = {key: {} for key in job.groups}
    image = torch.zeros(3, 2, 2, dtype=torch.uint8) if plan.images else None
    for index, sample in enumerate(plan.samples):
        states = (torch.zeros(1, 1),) * len(sample.group.kept_steps)
        log_probs = (torch.tensor(0.0),) * len(sample.group.window)
        job.store(index, image, SharedLatent(torch.zeros(1, 1), states=states, log_probs=log_probs))
    return to_bytes(replace(job.future.result(), **(stamp if lora else {})))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def reply(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.ports.append(self.client_address[1])
        status, record = 200, RECORD | server.stamp
        if self.path == "/v1/service":
            data = json.dumps(INFO).encode()
        elif server.proxy_says:
            status, data = server.proxy_says.pop(0)
        elif self.path.startswith("/v1/adapters"):
            data = json.dumps(record).encode()
        else:
            kind = server.kind or (RolloutRequest if self.path == "/v1/rollouts" else ImageRequest)
            stamp = {key: record[key] for key in ("name", "version", "digest")}
            data = answer(kind, json.loads(body) | server.instead, stamp)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = reply

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def listening():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(listening):
    vars(listening).update(ports=[], proxy_says=[], instead={}, stamp={}, kind=None)
    with rlserve.connect(listening.url) as listening.client:
        yield listening


def test_a_forked_child_and_its_parent_share_no_connection(server):
    def child():
        assert policy.rollout("child").prompts == ["child"]
        server.client.close()

    policy = server.client.policy("policy")
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert policy.rollout("parent").prompts == ["parent"]
    before, childs, parents = server.ports[-3:]
    assert before == parents != childs


def test_only_the_process_that_started_something_stops_it():
    script = """
import atexit, contextlib, os, sys
from rlserve.client.forking import only_in_this_process

@contextlib.contextmanager
def service():
    try:
        yield
    finally:
        write(1, f"stopped by the {who}".encode())

write, who, stack = os.write, "parent", contextlib.ExitStack()
stack.enter_context(service())
atexit.register(stop := only_in_this_process(stack.pop_all()))
if os.fork() == 0:
    who = "child"
    stop()
    sys.exit()
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"stopped by the parent"


ASKED = {"prompts": ["a", "b"], "negative_prompt": "no", "n": 2, "steps": 4, "guidance_scale": 2.0, "window": [1]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("instead", "stamp", "what"),
    [
        ({"prompts": ["a", "c"]}, {}, "prompts"),
        ({"negative_prompt": "yes"}, {}, "negative prompts"),
        ({"n": 3}, {}, "number of samples"),
        ({"seed": 1}, {}, "seeds"),
        ({"noise_seeds": [1, 2]}, {}, "noise seeds"),
        ({"steps": 5}, {}, "steps"),
        ({"guidance_scale": 3.0}, {}, "guidance_scale"),
        ({"same_noise": True}, {}, "same_noise"),
        ({"window": [2]}, {}, "window"),
        ({"images": False}, {}, "images"),
        ({"lora": {"scale": 0.5}}, {}, "scale"),
        ({"lora": None}, {}, "adapter"),
        ({}, {"name": "other"}, "adapter"),
        ({}, {"version": 2}, "version"),
        ({}, {"digest": "0" * 32}, "digest"),
    ],
)
def test_a_batch_that_answers_another_request_is_refused(server, instead, stamp, what):
    policy = server.client.policy("policy")
    assert len(policy.rollout(**ASKED)) == 4
    server.instead, server.stamp = instead, stamp
    with pytest.raises(errors.RLServeError, match=f"doesn't answer this request: its [a-z ]*{what} should be"):
        policy.rollout(**ASKED)


def test_images_and_records_that_answer_another_request_are_refused(server):
    client = server.client
    assert client.publish("policy", adapter(1), step=5).version == 3
    for call in (
        lambda: client.publish("policy", adapter(2), step=5),
        lambda: client.publish("policy", adapter(1), step=6),
        lambda: client.publish("other", adapter(1), step=5),
        lambda: client.policy("policy", version=2),
        lambda: client.generate("a", lora="policy", min_version=4),
        lambda: client.generate("a"),
    ):
        with pytest.raises(errors.RLServeError, match="doesn't answer this request"):
            call()
    server.kind = RolloutRequest
    with pytest.raises(errors.RLServeError, match="being a rollout"):
        client.generate("a", lora=None)


@pytest.mark.slow
def test_every_right_reply_passes(server):
    @settings(max_examples=40)
    @given(
        prompts=st.lists(st.sampled_from(["a", "", [1, 2], {"clip": [3]}]), min_size=1, max_size=3),
        n=st.integers(1, 3),
        seeding=st.sampled_from(["none", "seed", "seeds"]),
        extra=st.sampled_from([None, {}, {"window": []}, {"window": [2, 0]}, {"same_noise": True}, {"images": False}]),
    )
    def passes(prompts, n, seeding, extra):
        count = len(prompts) * n
        options = {"none": {"n": n}, "seed": {"n": n, "seed": 0}, "seeds": {"seeds": [7] * count}}[seeding]
        call = server.client.generate if extra is None else server.client.rollout
        assert len(call(prompts, lora="policy", scale=0, **options, **extra or {})) == count

    passes()


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (401, errors.AuthenticationError),
        (403, errors.ForbiddenError),
        (413, errors.TooLargeError),
        *((status, errors.RLServeError) for status in (200, 302, 400, 404, 501)),
    ],
)
def test_a_proxys_own_error_is_raised_at_once(server, status, error):
    for call in (lambda: server.client.publish("policy", adapter(1), step=5), lambda: server.client.remove("policy")):
        server.proxy_says = [(status, b"<html>No</html>")]
        with pytest.raises(error) as caught:
            call()
        assert type(caught.value) is error


@pytest.mark.slow
def test_a_proxy_that_cant_reach_the_service_is_tried_again(server):
    server.proxy_says = [(502, b"<html>Bad Gateway</html>"), (404, b"Path not found. Ping http://.../-/routes")]
    assert server.client.policy("policy").version == 3


@pytest.mark.parametrize(("protocol", "older"), [(None, "service"), (PROTOCOL + 1, "client")])
def test_a_service_of_another_release_is_refused_on_connecting(server, monkeypatch, capsys, protocol, older):
    monkeypatch.delitem(INFO, "protocol")
    if protocol:
        monkeypatch.setitem(INFO, "protocol", protocol)
    with pytest.raises(errors.ConfigError, match=f"speaks protocol {protocol or 0}.*upgrade rlserve for the {older}"):
        rlserve.connect(server.url)
    assert main(["status", "--url", server.url]) == 1
    assert f"upgrade rlserve for the {older}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("unknown", [False, True])
def test_whether_an_outcome_is_unknown_survives_http_and_pickling(server, unknown):
    sent = errors.DeadlineError("late", "timeout")
    sent = sent.with_unknown_outcome() if unknown else sent
    server.proxy_says = [(504, json.dumps(sent.to_json()).encode())]
    with pytest.raises(errors.DeadlineError) as caught:
        server.client.remove("policy")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.outcome_unknown, error.message, error.param) == (unknown, sent.message, "timeout")
