"""A run stays on the base model that it began with."""

import pytest

from rlserve.diffusion.loading.identity import base_checksum
from rlserve.errors import ConfigError
from rlserve.training.resuming import choose_revision, record_base
from tests import toys
from tests.hub import REPO
from tests.training.jobs import job


def checksum(model):
    return base_checksum(model, "bfloat16")


def test_a_resumed_run_keeps_its_commit_when_main_moves(hub, sd3, tmp_path):
    config, first = job(REPO), hub.push(sd3)
    assert choose_revision(config, tmp_path) == first
    record_base(config, first, checksum(toys.pipeline("sd3").transformer), tmp_path, resuming=False)
    second = hub.push(sd3)
    assert (choose_revision(config, tmp_path), choose_revision(config, tmp_path / "new")) == (first, second)


def test_a_run_does_not_resume_on_other_weights(sd3, tmp_path):
    model = toys.pipeline("sd3").transformer
    record_base(job(sd3), None, checksum(model), tmp_path, resuming=False)
    record_base(job(sd3), None, checksum(toys.add_lora(model).bfloat16()), tmp_path, resuming=True)
    model.proj_out.weight.data *= 2
    with pytest.raises(ConfigError, match="began on other base weights"):
        record_base(job(sd3), None, checksum(model), tmp_path, resuming=True)


@pytest.mark.slow
def test_a_run_that_counted_its_untrained_denoiser_is_still_checked(tmp_path):
    pipe = toys.pipeline("wan-a14b")
    pipe.save_pretrained(tmp_path / "model")
    config = job(tmp_path / "model", lora={"denoisers": ["transformer"]})
    both = checksum({"transformer": pipe.transformer, "transformer_2": pipe.transformer_2})
    for run in ("same", "changed"):
        (tmp_path / run).mkdir()
        record_base(config, None, both, tmp_path / run, resuming=False)
    record_base(config, None, checksum(pipe.transformer), tmp_path / "same", resuming=True)

    pipe.transformer.proj_out.weight.data *= 2
    pipe.save_pretrained(tmp_path / "model")
    with pytest.raises(ConfigError, match="began on other base weights"):
        record_base(config, None, checksum(pipe.transformer), tmp_path / "changed", resuming=True)
