"""verl-omni has a rollout pipeline for each model, with its own parameters and reply. These stand in for them."""

from rlserve.diffusion.settings import Profile
from rlserve.integrations.verl.job import FLUX, QWEN_21, QWEN_EDIT, QWEN_IMAGE, SD3, WAN, VerlJob
from rlserve.integrations.verl.pipelines.base import OmniPipeline
from rlserve.integrations.verl.pipelines.flux import OmniFlux
from rlserve.integrations.verl.pipelines.qwen import OmniQwen21, OmniQwenEdit, OmniQwenImage
from rlserve.integrations.verl.pipelines.sd3 import OmniSD3
from rlserve.integrations.verl.pipelines.wan import OmniWan

_PIPELINES: dict[str, type[OmniPipeline]] = {
    SD3: OmniSD3,
    QWEN_IMAGE: OmniQwenImage,
    QWEN_EDIT: OmniQwenEdit,
    QWEN_21: OmniQwen21,
    WAN: OmniWan,
    FLUX: OmniFlux,
}


def pipeline_for(job: VerlJob, profile: Profile) -> OmniPipeline:
    """`profile` is that of the service's model."""
    return _PIPELINES[job.architecture](job, profile)
