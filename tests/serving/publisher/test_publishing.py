"""Who may go back a step, what a failed call may have changed, and what a sleep and a lease wait for. Without Ray."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
import uuid

import pytest
import torch

from rlserve import errors
from rlserve.client import publish_queue
from rlserve.client.connection import submit, wait_for
from rlserve.diffusion.request import RolloutRequest
from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.formats import write_peft
from rlserve.protocol.messages import Lora
from rlserve.serving import gateway
from tests.service import eventually
from tests.serving.in_process import adapter, in_process
from tests.serving.publisher.full_disk import full_disk


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "_LINGER", 0)
    with in_process(tmp_path, monkeypatch) as service:
        yield service


def sample(service, key=None, **lora):
    """Gives the version that the worker was sent."""

    async def ask():
        [version], _ = await service.gateway.sample(
            RolloutRequest(prompts="a"), (Lora(**lora),), key or uuid.uuid4().hex
        )
        return version

    return submit(ask())


def train(client, *steps):
    return [client.publish("policy", adapter(step), step=step) for step in steps]


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [(), (4,)])
@pytest.mark.parametrize("restart", [False, True])
def test_a_late_rank_gets_its_steps_version_and_the_later_step_stays(local, earlier, restart, caplog):
    a, b = local.connect(), local.connect()
    train(b, *earlier)
    five, six = train(a, 5, 6)
    eventually(lambda: not local.publisher._versions.entries["policy"].retired)
    if restart:
        wait_for(local.restart_publisher())
    assert train(b, 5) == [five]
    assert a.policy("policy") == six
    assert f"if_version={six.version}" in caplog.text
    assert train(b, 6) == [six]


@pytest.mark.slow
def test_a_late_rank_and_a_rollback_differ_over_http_too(local, caplog):
    a, b = local.connect(http=True), local.connect(http=True)
    five, six = train(a, 5, 6)
    assert train(b, 5) == [five]
    assert b.policy("policy") == six
    assert "late rank" in caplog.text
    assert train(a, 5)[0].version == 3
    for change in (lambda: a.pin("policy"), a.sleep, a.wake, lambda: a.remove("policy")):
        change()
    assert a.status()["adapters"] == []


def test_a_rank_that_connects_for_each_publish_is_late_too(local):
    _, six = train(local.connect(), 5, 6)
    with local.connect() as b:
        train(b, 5)
        assert b.policy("policy") == six


def first_client_of_a_process(service):
    service.session = uuid.uuid4().hex  # under which this process has no past
    return service.connect()


def test_a_rank_that_connects_after_a_later_step_is_out_is_late_too(local):
    zero, one = train(local.connect(), 0, 1)
    time.sleep(0.2)  # longer than a message takes
    late = first_client_of_a_process(local)
    assert train(late, 0) == [zero]
    assert late.policy("policy") == one
    assert train(late, 1) == [one]


@pytest.mark.slow
@pytest.mark.parametrize("ray_worker", [False, True])
def test_a_job_is_as_old_as_its_process_unless_ray_started_that_ahead(ray_worker):
    script = """
import time
began = time.monotonic()
time.sleep(0.2)
importing = time.monotonic()
from rlserve.client.publish_queue import _running_for
print(began, importing, time.monotonic() - _running_for(), -_running_for() + time.monotonic())
"""
    variables = os.environ | {"RAY_RAYLET_PID": str(os.getpid() if ray_worker else 1)}
    before = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", script], env=variables)
    began, importing, earliest, latest = map(float, output.split())
    if ray_worker:
        assert latest >= importing
    else:
        assert latest >= before - 0.02  # the system counts in hundredths of a second
        assert earliest <= began


def by_the_same_client(service, trainer, monkeypatch):
    return train(trainer, 5)[0]


def by_a_job_that_is_run_again(service, trainer, monkeypatch):
    trainer.close()
    return train(service.connect(), 5)[0]


def by_a_new_process(service, trainer, monkeypatch):
    monkeypatch.setattr(publish_queue, "_running_for", lambda: 0.0)
    client = first_client_of_a_process(service)
    with pytest.raises(errors.ConflictError):  # a failed first try doesn't make it a rank of the old job
        client.publish("policy", adapter(5), step=5, if_version=9)
    return train(client, 5)[0]


def after_the_service_restarts(service, trainer, monkeypatch):
    service.session = uuid.uuid4().hex
    wait_for(service.restart_publisher())
    return train(service.connect(), 5)[0]


def by_naming_the_version_to_replace(service, trainer, monkeypatch):
    return service.connect().publish("policy", adapter(5), step=5, if_version=2)


def with_other_weights(service, trainer, monkeypatch):
    return service.connect().publish("policy", adapter(50), step=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "go_back",
    [
        by_the_same_client,
        by_a_job_that_is_run_again,
        by_a_new_process,
        after_the_service_restarts,
        by_naming_the_version_to_replace,
        with_other_weights,
    ],
)
def test_a_resume_or_a_rollback_goes_backwards(local, go_back, monkeypatch):
    train(trainer := local.connect(), 5, 6)
    time.sleep(0.2)  # no process starts within the time that a message takes
    resumed = go_back(local, trainer, monkeypatch)
    assert (resumed.version, resumed.step) == (3, 5)
    assert local.connect().policy("policy") == resumed
    assert train(local.connect(), 6)[0].version == 4


def test_the_publisher_refuses_what_a_worker_would(tmp_path, monkeypatch):
    narrow = adapter(1, torch.bfloat16, rank=32)
    assert narrow.nbytes == 8192
    model = torch.nn.ModuleDict({"x": torch.nn.Linear(64, 64)})
    with pytest.raises(errors.TooLargeError) as worker:
        DiffusionLoRAManager(model, lora_dtype=torch.float32, max_device_bytes=10_000).check(narrow)
    with in_process(tmp_path, monkeypatch, lora_dtype="float32", max_device_lora_bytes=10_000) as service:
        with pytest.raises(errors.TooLargeError) as publisher:
            service.connect().publish("policy", narrow)
        assert service.connect().status()["adapters"] == []
    assert publisher.value.message == worker.value.message


def test_a_narrower_lora_dtype_makes_room_but_must_hold_the_values(tmp_path, monkeypatch):
    with in_process(tmp_path, monkeypatch, lora_dtype="float16", max_device_lora_bytes=10_000) as service:
        assert service.connect().publish("policy", adapter(1, rank=32)).version == 1
        with pytest.raises(errors.AdapterError, match="x would overflow"):
            service.connect().publish("policy", adapter(1e5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda client: client.publish("policy", adapter(2), timeout=0.1),
        lambda client: client.remove("policy", timeout=0.1),
        lambda client: client.pin("policy", timeout=0.1),
        lambda client: client.wake(timeout=0.1),
    ],
    ids=["publish", "remove", "pin", "wake"],
)
def test_a_change_that_gets_no_answer_says_that_its_outcome_is_unknown(local, change):
    train(client := local.connect(), 1)
    with local.paused(), pytest.raises(errors.DeadlineError, match="outcome is unknown") as caught:
        change(client)
    assert caught.value.outcome_unknown


@pytest.mark.parametrize("waiting", [1, 4])
def test_a_publish_keeps_its_deadline_behind_others_and_then_is_never_sent(local, waiting):
    client = local.connect()
    with local.paused():
        futures = [client.publish("policy", adapter(i), step=i, wait=False, timeout=10) for i in range(waiting)]
        with pytest.raises(errors.DeadlineError, match="wasn't sent"):
            client.publish("policy", adapter(9), step=9, timeout=0.1)
        assert not any(future.done() for future in futures)
    client.pin("policy")  # which waits for them too
    assert client.policy("policy") == futures[-1].result()
    assert train(client, 10)[0].version == waiting + 1


def test_a_publish_that_timed_out_never_overtakes_the_next(local):
    client = local.connect()
    local.handle.delay = 0.5
    with pytest.raises(errors.DeadlineError):
        client.publish("policy", adapter(1), step=1, timeout=0.1)
    local.handle.delay = 0
    [second] = train(client, 2)
    eventually(lambda: sum(client.status()["publishes"][each] for each in ("published", "refused")) == 2)
    assert client.policy("policy") == second


@pytest.mark.slow
def test_a_sleep_that_fails_leaves_the_service_awake(local):
    train(client := local.connect(), 1)
    with local.paused(), pytest.raises(errors.DeadlineError):
        client.sleep(timeout=0.1)
    assert client.status()["mode"] == "awake"


def test_wake_sleep_and_remove_work_on_a_full_disk(local):
    train(client := local.connect(), 1)
    client.sleep()
    with full_disk():
        with pytest.raises(errors.StorageError, match="Nothing has changed"):
            train(client, 2)
        client.wake()
        assert sample(local, name="policy").result().step == 1
        client.sleep()
        client.remove("policy")
        wait_for(local.restart_publisher())
        status = client.status()
    assert (status["mode"], status["adapters"]) == ("asleep", [])
    assert train(client, 3)[0].version == 2


@pytest.mark.slow
def test_a_sleep_ends_with_the_admitted_work_while_refused_callers_keep_trying(local):
    async def keep_trying(delay):
        await asyncio.sleep(delay)
        while True:
            with contextlib.suppress(errors.AsleepError):
                await asyncio.wrap_future(sample(local, name="policy"))
            await asyncio.sleep(0.1)

    train(client := local.connect(), 1)
    local.handle.delay = 0.2  # longer than their pause, so some caller is always waiting for its refusal
    local.work = lambda *_: asyncio.sleep(0.3)
    admitted = sample(local, name="policy")
    for caller in range(64):
        submit(keep_trying(caller / 100))
    eventually(lambda: local.publisher._versions.leases)
    client.sleep(timeout=10)
    assert admitted.done() and admitted.result().version == 1


@pytest.mark.slow
def test_a_lease_lasts_until_both_overlapping_attempts_have_ended(local):
    gates = []

    async def work(plan, version):
        gates.append(gate := asyncio.Event())
        await gate.wait()

    async def finish(attempt):
        gates[attempt].set()

    train(client := local.connect(), 1)
    local.work = work
    first = sample(local, "key", name="policy")
    eventually(lambda: len(gates) == 1)
    train(client, 2)
    second = sample(local, "key", name="policy")
    eventually(lambda: len(gates) == 2)
    wait_for(finish(0))
    version = first.result()
    time.sleep(0.8)  # three rounds of releasing and freeing
    assert local.publisher._versions.find("policy", 1) == version
    wait_for(finish(1))
    assert second.result() == version
    eventually(lambda: not local.publisher._versions.entries["policy"].retired)


def test_a_key_that_is_used_again_gets_the_version_that_it_asks_for(local):
    client = local.connect()
    for step in (1, 2):
        client.publish("policy", adapter(step), keep=2)
    assert [sample(local, "key", name="policy", version=each).result().version for each in (1, 2)] == [1, 2]


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(
    ("beside", "error"),
    [
        ({"digest": "0" * 32}, errors.GoneError),
        ({"min_version": 3}, errors.ConflictError),
        ({"version": 1}, errors.InvalidRequestError),
        ({}, errors.AsleepError),
    ],
)
def test_a_refused_request_by_path_publishes_nothing(local, tmp_path, monkeypatch, known, beside, error):
    monkeypatch.setattr(gateway, "_SETTLE", 0)
    client = local.connect()
    write_peft(adapter(1), tmp_path / "style")
    if known:
        sample(local, local_path="style").result()
    before = client.status()["adapters"]
    if not beside:
        client.sleep()
    with pytest.raises(error):
        sample(local, local_path="style", **beside).result()
    assert client.status()["adapters"] == before


def test_what_stands_beside_a_path_is_honoured(local, tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "_SETTLE", 0)
    write_peft(adapter(1), tmp_path / "style")
    for int_id in (7, 8):
        version = sample(local, local_path="style", digest=adapter(1).digest, min_version=1, int_id=int_id).result()
        assert (version.name, version.version, version.int_id) == ("style", 1, int_id)
    with pytest.raises(errors.ConflictError, match="int_id 8, not 7"):
        sample(local, name="style", int_id=7).result()

    local.connect().publish("style", adapter(1))  # from now on it is a published adapter, which no path replaces
    write_peft(adapter(2, rank=4), tmp_path / "style")
    with pytest.raises(errors.ConflictError, match="may not replace"):
        sample(local, local_path="style").result()
