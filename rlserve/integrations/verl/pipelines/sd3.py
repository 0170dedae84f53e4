"""SD3 and SD3.5."""

from typing import Any

from rlserve.integrations.verl.pipelines.base import Call, OmniPipeline, guidance, needs_extra_tokenizers, prompts
from rlserve.integrations.verl.sampling import Params


class OmniSD3(OmniPipeline):
    rounds_size = False

    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        if not call.extra_prompt_ids or (call.negative_prompt_ids is not None and not call.negative_extra_prompt_ids):
            raise needs_extra_tokenizers("SD3", "tokenizer_3")
        return prompts(call.extra_prompt_ids, call.negative_extra_prompt_ids) | guidance(params, "guidance_scale")
