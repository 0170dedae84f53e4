"""The keyword options of the public calls, for editors, type checkers and `help`. Validation doesn't read them.

Most options are declared by the pydantic models that validate them, and `scripts/write_keywords.py` copies those into
the end of this file. The options that only the Python client has are declared here.
"""

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from PIL.Image import Image
from torch import Tensor
from typing_extensions import TypedDict

F = TypeVar("F", bound=Callable[..., Any])
Integers = Sequence[int] | Tensor | np.ndarray
Floats = Sequence[float] | Tensor | np.ndarray
Prompt = str | Integers | Mapping[str, Integers]  # text, token ids, or token ids for each text encoder
Prompts = Prompt | Sequence[Prompt] | None


def listed(keywords: type) -> Callable[[F], F]:
    """Ends a function's docstring with the type and the help of each option in `keywords`."""

    def decorate(function: F) -> F:
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *_help(keywords.__name__)])
        return function

    return decorate


def _help(name: str) -> Iterator[str]:
    if node := _classes().get(name):
        for base in node.bases:
            yield from _help(ast.unparse(base))
        for option, text in itertools.pairwise(node.body):
            if isinstance(option, ast.AnnAssign) and isinstance(text, ast.Expr):
                yield f"    {ast.unparse(option)}\n        {ast.literal_eval(text.value)}"


@functools.cache
def _classes() -> dict[str, ast.ClassDef]:
    """Python keeps no docstrings of attributes, so they are read from this file, if it is installed as source."""
    try:
        module = ast.parse(inspect.getsource(sys.modules[__name__]))
    except OSError:
        return {}
    return {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}


class AnyLoRARequest(Protocol):
    """rlserve's `LoRARequest`, vLLM's or verl's."""

    @property
    def lora_int_id(self) -> int: ...


class _CallKeywords(TypedDict, total=False):
    timeout: float | None
    """Seconds for the whole call. By default the timeout given to connect, or else the service's request_timeout."""


class _SourceKeywords(_CallKeywords, total=False):
    config: Any
    """For a state dict or a file: the adapter's LoraConfig, or its dict."""
    partial: bool
    """Accept an adapter whose tensors don't cover its target_modules."""
    adapter_name: str | None
    """Which of a model's adapters to publish."""
    full: bool
    """Publish the denoiser's own tensors, and not an adapter."""
    frozen: bool | Collection[str] | None
    """With full: the tensors that may be missing, as names, prefixes and wildcards, or True for any."""


# The rest of this file is written by scripts/write_keywords.py. To change it, change the models and run that.


class PublishKeywords(_SourceKeywords, total=False):
    step: int | None
    """The trainer's label. It may go backwards, but a rank that is merely late doesn't replace a later step."""
    keep: int | None
    """How many versions the name holds from now on. At first, 1."""
    if_version: int | None
    """Publish only if this is the newest version; 0 if there must be none."""
    int_id: int | None
    """vLLM's number for the adapter."""
    durable: bool
    """False keeps full weights in memory only: they are gone once the publisher restarts."""


class GenerateKeywords(_CallKeywords, total=False):
    height: int | None
    """The height in pixels."""
    width: int | None
    """The width in pixels."""
    steps: int | None
    """Denoising steps."""
    guidance_scale: float | None
    """The strength of guidance."""
    true_cfg_scale: float | None
    """The strength of classifier-free guidance for FLUX.1 and Qwen-Image."""
    max_sequence_length: int | None
    """The tokens that a prompt is cut or padded to."""
    flow_shift: float | None
    """Moves the steps towards high noise."""
    frames: int | None
    """The frames of a video."""
    guidance_scale_2: float | None
    """The guidance of a second denoiser, which takes the low-noise steps. By default guidance_scale."""
    input_size: Literal["auto", "keep"] | None
    """auto resizes input images as the pipeline would; keep leaves them at their size."""
    vae_use_tiling: bool | None
    """Run Wan's VAE in tiles, which takes less memory and changes the pixels."""
    negative_prompt: Prompts
    """What guidance steers away from: one prompt for all prompts, or one for each."""
    input_images: Sequence[Sequence[Image | Tensor]] | None
    """For each prompt, the images to edit or to start a video from. One list serves all prompts."""
    n: int | None
    """Samples for each prompt."""
    seed: int | None
    """The samples' seeds are derived from it. By default it is random."""
    seeds: Integers | None
    """The exact seed of each sample, grouped by prompt."""
    scale: float | None
    """Multiplies the adapter's own strength."""


class RolloutKeywords(GenerateKeywords, total=False):
    sampler: str | None
    """sde, cps, dance_sde or ddim."""
    noise_level: float | None
    """The noise of a recorded step."""
    same_noise: bool
    """Start a prompt's samples from one latent."""
    branches: Integers | None
    """Makes a tree: at each recorded step, every node has this many children."""
    sigmas: Floats | None
    """A flow model's noise level at each step, used as given: no shift is applied."""
    integer_timesteps: bool
    """With sigmas: round down the timesteps that the denoiser gets, for a trainer that does."""
    window: Integers | Sequence[Integers] | None
    """The steps that are stochastic and recorded, or such a list for each prompt. By default all but the last."""
    noise_seeds: Integers | None
    """The exact seed of each sample's initial latent, or one for each prompt."""
    latents: Tensor | None
    """The initial latents themselves: one for each sample, one for each prompt, or one for all."""
    images: bool
    """False leaves the images out of the reply, and skips decoding unless a reward needs them."""
    means: bool
    """Record each recorded step's mean too."""
    metadata: dict[str, Any] | Sequence[dict[str, Any]] | None
    """A JSON object for each prompt. It goes to the rewards, and comes back in the batch."""
    rewards: str | Sequence[str] | None
    """Names of the service's rewards, which score every sample."""
    allow_unscored: bool
    """An image that a reward declines to score gets NaN. Otherwise it fails the request."""
    held_out: bool
    """These samples evaluate the policy and don't train it. The live page plots their rewards separately."""


class _VersionKeywords(TypedDict, total=False):
    version: int | None
    """Exactly this version of the adapter. By default the newest."""
    min_version: int | None
    """Fail rather than sample from a version older than this."""


class ClientGenerateKeywords(GenerateKeywords, _VersionKeywords, total=False):
    pass


class ClientRolloutKeywords(RolloutKeywords, _VersionKeywords, total=False):
    pass


class LaunchKeywords(TypedDict, total=False):
    revision: str | None
    """A branch, tag or commit of a Hugging Face id. It is resolved to a commit once, for all replicas."""
    variant: str | None
    """Load the weights files of this variant, such as fp16. By default the plain ones, where there are any."""
    defaults: Mapping[str, Any]
    """Sampling settings for requests that leave them out, in place of the pipeline's own."""
    replicas: int
    """Worker replicas. With max_replicas, the fewest."""
    max_replicas: int | None
    """Autoscale up to this many workers."""
    upscale_delay: float
    """Seconds for which more workers must be wanted before they start."""
    downscale_delay: float
    """Seconds for which fewer workers must be wanted before they stop."""
    host: str
    """Where HTTP listens. Beyond loopback it needs api_key or allow_unauthenticated."""
    port: int
    """The HTTP port; 0 takes a free one, or that of a Serve that is already running."""
    name: str
    """The Serve application's name."""
    route_prefix: str
    """Where the routes start, for several applications on one Serve."""
    address: str | None
    """A running Ray cluster, or "auto". Without it rlserve starts its own."""
    dashboard: bool
    """Whether rlserve's own Ray has a dashboard."""
    page_samples: int
    """The newest samples that the live page keeps; 0 turns that off."""
    state_dir: str | PathLike[str] | None
    """Keeps published versions across restarts. Without it they live in a temporary folder."""
    allow_other_model: bool
    """Open a state folder whose versions were published for other base weights."""
    dtype: Literal["float32", "bfloat16", "float16"] | None
    """The model's dtype. By default bfloat16 on a GPU and float32 on a CPU."""
    lora_dtype: Literal["float32", "bfloat16", "float16"] | None
    """The dtype that adapters compute in. By default the one they were published in."""
    autocast: Literal["bfloat16", "float16"] | None
    """Run the denoiser under torch.autocast, as a mixed-precision trainer does."""
    deterministic: bool
    """One sample per forward pass, so that results agree bit for bit."""
    compile: bool
    """Compile the denoiser's repeated blocks. Recorded steps keep the bits of the uncompiled model."""
    max_lora_rank: int
    """The largest rank of an adapter under compile."""
    cuda_graphs: bool
    """With compile or deterministic on a GPU, replay small forward passes from CUDA graphs."""
    offload: str | Sequence[str]
    """What stays in host memory until it is used."""
    parallel: Mapping[str, int]
    """Spread each replica over N devices, by {weights: N} or {sequence: N}. As a flag, weights=N or sequence=N."""
    max_batch_size: int | None
    """The most samples in a forward pass. By default chosen for the device and the image size."""
    lora_dirs: Sequence[str | PathLike[str]]
    """Folders from which a request may load an adapter by path."""
    lora_path: str | PathLike[str] | None
    """An adapter to load at start-up, under the name "default"."""
    lora_scale: float
    """The strength of that adapter."""
    lora_backend: Literal["peft", "distill"]
    """distill fuses lora_path into the base weights instead."""
    max_cpu_loras: int
    """Adapter versions that a replica caches."""
    max_device_lora_bytes: int
    """Bytes of adapters that a replica keeps on its accelerator."""
    prompt_cache_bytes: int
    """Bytes of prompt embeddings that a replica caches."""
    rewards: Mapping[str, str | Mapping[str, Any]]
    """The rewards that a request may name: NAME: SPEC, or {spec, replicas, gpus, batch_size, timeout, per_group}."""
    gpus_per_replica: float | None
    """GPUs that each replica, or each of its ranks, asks Ray for, up to 1. By default 1 if the cluster has any."""
    cpus_per_replica: float
    """CPUs that each replica, or each of its ranks, asks Ray for."""
    threads: int | None
    """Torch threads per replica, or per rank. By default the host's cores are divided among them."""
    devices: Sequence[str]
    """Share GPUs that another job holds: "RAY_NODE_ID/GPU_ID" for each replica or rank, or "RAY_NODE_ID/cpu"."""
    worker_resources: Mapping[str, float]
    """Custom Ray resources that each replica asks for."""
    publisher_resources: Mapping[str, float]
    """Ray resources that keep the publisher beside its state folder. By default, the head node."""
    api_key: str | None
    """Guards every route but /health and the live page's static files. By default $RLSERVE_API_KEY."""
    generate_key: str | None
    """A second key, which may only generate. By default $RLSERVE_GENERATE_KEY."""
    allow_unauthenticated: bool
    """Listen beyond loopback without a key."""
    allowed_hosts: Sequence[str]
    """Further host names by which the service is reached, such as a proxy's, without ports. * is a wildcard."""
    max_samples: int
    """Samples in one request."""
    max_pixels: int
    """Pixels in one image."""
    max_video_pixels: int
    """Pixels in all the frames of one video."""
    max_input_pixels: int
    """Pixels in one input image, before it is resized for the model."""
    max_input_images: int
    """Input images for one prompt."""
    max_steps: int
    """Denoising steps that a request may ask for."""
    max_prompt_length: int
    """Characters or token ids in one prompt."""
    max_trajectory_bytes: int
    """Bytes of latents and images in one reply."""
    max_body_bytes: int
    """Bytes in a JSON body."""
    max_adapter_bytes: int
    """Bytes in one adapter."""
    max_adapters: int
    """Names that hold a version."""
    max_queued_samples: int
    """Samples admitted and not yet answered. Past it comes a 429."""
    max_queued_bytes: int
    """Reply bytes admitted and not yet answered. Past it comes a 429."""
    startup_timeout: float
    """Seconds to wait for the replicas to load the model. It starts again whenever a download moves."""
    request_timeout: float
    """Seconds that a request may take, unless it says otherwise."""
    stall_timeout: float
    """Seconds without a finished step after which a busy replica is replaced."""
    lease_seconds: float
    """How long a version outlives a holder that died."""
