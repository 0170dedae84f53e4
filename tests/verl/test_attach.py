"""What a job checks of a running service before it publishes to it. The service runs in this process."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from rlserve.client.connection import wait_for
from rlserve.diffusion.models import identify_model
from rlserve.errors import ConfigError
from rlserve.integrations.verl.job import read_job
from rlserve.integrations.verl.server import Server
from tests.serving.in_process import in_process
from tests.verl.jobs import PARAMS, job, model_config, trained, without_a_model


@pytest.fixture
def service(sd3, engine, tmp_path, monkeypatch, request):
    """A float32 service, with any further settings that the test gives."""
    with in_process(tmp_path, monkeypatch, engine, model=str(sd3), **getattr(request, "param", {})) as service:
        wait_for(service.publisher.offer_model(identify_model(str(sd3))))
        monkeypatch.setattr("rlserve.integrations.verl.server.connect", lambda *_: service.connect())
        yield service


def attach(settings):
    return asyncio.run(Server(settings)._open([]))


@pytest.mark.usefixtures("service")
def test_the_weights_decide_and_not_the_folders_name(sd3, tmp_path):
    assert attach(job(path=shutil.copytree(sd3, tmp_path / "renamed"), attach="lab"))
    tuned = shutil.copytree(sd3, tmp_path / "elsewhere" / sd3.name)
    trained(1).save_pretrained(tuned / "transformer")
    with pytest.raises(ConfigError, match="has other weights"):
        attach(job(path=tuned, attach="lab"))


@pytest.mark.parametrize("service", [{"lora_dtype": "bfloat16"}], indirect=True)
def test_another_lora_dtype_is_refused_for_a_job_that_trains_an_adapter(sd3, service):
    with pytest.raises(ConfigError, match=r"lora_dtype bfloat16: .* --lora-dtype float32"):
        attach(job(path=sd3, attach="lab"))
    rollout = {"dtype": "fp32", "engine_kwargs": {"rlserve": {"attach": "lab"}}}
    assert attach(read_job(rollout, model_config(sd3, lora_rank=0)))


def test_another_dtype_is_refused_at_the_start_or_else_at_the_first_sample(sd3, service, monkeypatch):
    rollout = {"dtype": "bf16", "engine_kwargs": {"rlserve": {"attach": "lab"}}}
    settings = read_job(rollout, model_config(sd3, lora_rank=0))

    async def sample():
        server = Server(settings)
        server._pipeline = without_a_model(settings)
        await server.start([], [asyncio.Future()])  # no replica has told the publisher its dtype
        policy = await server._client.publish_async("policy", trained(1), full=True)
        await server.synced(policy.version, 0)
        await server.generate("id", [1], PARAMS, extra_prompt_ids={"clip": [1], "t5": [1]})

    with pytest.raises(ConfigError, match=r"computes in bfloat16, .* has dtype float32"):
        asyncio.run(sample())

    async def status(*args):
        return await without_replicas(*args) | {"replicas": [{"dtype": "float32"}]}

    without_replicas = service.gateway.status
    monkeypatch.setattr(service.gateway, "status", status)
    with pytest.raises(ConfigError, match=r"computes in bfloat16, .* has dtype float32"):
        attach(settings)


@pytest.mark.parametrize("service", [{"rewards": {"pick": "pickscore"}}], indirect=True)
def test_the_service_must_have_the_reward_and_the_data_its_prompt(sd3, service):
    settings = job(path=sd3, attach="lab")
    with pytest.raises(ConfigError, match=r"scores with text, and .* has pick"):
        attach(replace(settings, rewards=("text",)))
    with pytest.raises(ConfigError, match="pick would be given the wrong prompt: row 1"):
        attach(replace(settings, rewards=("pick",), row_without_prompt="row 1"))
