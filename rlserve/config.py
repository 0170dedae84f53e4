"""The service's settings: one model that feeds the flags, the YAML files, `launch` and the docs."""

from __future__ import annotations

import codecs
import math
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from rlserve.errors import ConfigError, InvalidRequestError, TooLargeError, explain

MiB, GiB = 1 << 20, 1 << 30
MAX_LENGTH = 1 << 20  # of a list or a prompt in any request
DEFAULT_ADAPTER = "default"  # the name under which `lora_path` is published
REWARD_NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
KEY_VARIABLES = {"api_key": "RLSERVE_API_KEY", "generate_key": "RLSERVE_GENERATE_KEY"}
TOKEN_PATH = Path("~/.ray/auth_token")

Dtype = Literal["float32", "bfloat16", "float16"]
# Paths are made absolute, since replicas have a working directory of their own.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Strict(BaseModel):
    """Frozen settings, in which an unknown name is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    refused_with: ClassVar[type[InvalidRequestError]] = InvalidRequestError


def _absolute_if_local(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.absolute()) if path.exists() else model


class ServedReward(Strict):
    """A reward with replicas of its own. A plain string stands for its spec."""

    spec: str = Field(min_length=1, description="Which reward it is, such as pickscore or file.py:function.")
    replicas: int = Field(default=1, ge=1, description="How many processes compute it.")
    gpus: float = Field(default=0, ge=0, le=1)
    """GPUs for each replica."""
    batch_size: int = Field(default=32, ge=1)
    """The most images in one call of the reward."""
    timeout: float = Field(default=300, gt=0)
    """Seconds that one call of the reward may take, not counting its time in the queue."""
    per_group: bool = False
    """Each call of the reward gets all the samples of one prompt, whatever `batch_size` is."""

    @model_validator(mode="before")
    @classmethod
    def _from_spec(cls, value: Any) -> Any:
        return {"spec": value} if isinstance(value, str) else value


class Parallel(Strict):
    """How a replica is spread over several devices. A flag gives it as text, such as `weights=2`."""

    weights: int = Field(default=1, ge=1)
    """Ranks that each keep a part of the denoiser's weights."""
    sequence: int = Field(default=1, ge=1)
    """Ranks that each keep all the weights, and compute a part of a pass's tokens."""

    @property
    def ranks(self) -> int:
        return self.weights * self.sequence

    def __str__(self) -> str:
        return f"{{sequence: {self.sequence}}}" if self.sequence > 1 else f"{{weights: {self.weights}}}"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return _from_flag(
            value, cls, "give the kind of split and its ranks, such as {weights: 2}, or weights=2 in a flag"
        )

    @model_validator(mode="after")
    def _one_kind(self) -> Parallel:
        if self.weights > 1 and self.sequence > 1:
            raise ValueError(
                f"weights and sequence can't be combined: use {{weights: {self.ranks}}}, or sequence alone"
            )
        return self


class Draft(Strict):
    """How a rollout with `draft=True` saves work after its window. A flag gives it as text, such as `stride=3`."""

    stride: int = Field(default=2, ge=1)
    """One draft step takes the place of up to this many of the schedule's steps."""
    guided_steps: int | None = Field(default=None, ge=0)
    """Only this many draft steps run guidance's unconditional pass, and the later ones drop it. By default all do."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return _from_flag(value, cls, "give its settings, such as {stride: 2}, or stride=2,guided_steps=1 in a flag")

    @model_validator(mode="after")
    def _saves_work(self) -> Draft:
        if self.stride == 1 and self.guided_steps is None:
            raise ValueError("a stride of 1 saves nothing: raise it, or set guided_steps")
        return self


def _from_flag(value: Any, kind: type[Strict], advice: str) -> Any:
    if isinstance(value, str) and all("=" in part for part in value.split(",")):
        return dict(part.strip().split("=", 1) for part in value.split(","))
    if not isinstance(value, dict | kind):
        raise ValueError(advice)
    return value


class ServeConfig(Strict):
    refused_with = ConfigError

    model: Annotated[str, Field(min_length=1), AfterValidator(_absolute_if_local)]
    """A Hugging Face id or a diffusers folder."""
    revision: str | None = Field(default=None, min_length=1)
    """A branch, tag or commit of a Hugging Face id. It is resolved to a commit once, for all replicas."""
    variant: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]{1,64}$")
    """Load the weights files of this variant, such as fp16. By default the plain ones, where there are any."""
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Sampling settings for requests that leave them out, in place of the pipeline's own."""
    replicas: int = Field(default=1, ge=0)
    """How many replicas of the model sample. With max_replicas, the number that autoscaling never goes below."""
    max_replicas: int | None = Field(default=None, ge=1)
    """Turns autoscaling on, up to this many replicas."""
    upscale_delay: float = Field(default=15, ge=0)
    """Seconds that the load must stay high before the autoscaler adds replicas."""
    downscale_delay: float = Field(default=600, ge=0)
    """Seconds that the load must stay low before the autoscaler removes replicas."""
    host: str = "127.0.0.1"
    """The address that HTTP listens on. Any but loopback needs api_key or allow_unauthenticated."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The HTTP port. 0 takes a free one, or Ray Serve's port if Serve is already running."""
    name: str = Field(default="rlserve", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")
    """The Serve application's name."""
    route_prefix: str = Field(default="/", pattern=r"^/([A-Za-z0-9_-]+(/[A-Za-z0-9_-]+)*)?$")
    """The path that all routes start with. It lets several services share one Ray Serve."""
    address: str | None = None
    """The address of a running Ray cluster to join, or "auto". Without it, rlserve starts a private cluster."""
    dashboard: bool = True
    """Whether the private Ray cluster runs Ray's dashboard."""
    page_samples: int = Field(default=24, ge=0)
    """How many of the newest samples the live page shows. With 0 it keeps none."""
    state_dir: AbsolutePath | None = None
    """The folder that keeps published versions across restarts. Without it, they are in a temporary folder."""
    allow_other_model: bool = False
    """Open a state folder whose versions were published for other base weights."""

    dtype: Dtype | None = None
    """The model's dtype. By default bfloat16 on a GPU and float32 on a CPU."""
    lora_dtype: Dtype | None = None
    """The dtype that adapters compute in. By default the one they were published in."""
    autocast: Literal["bfloat16", "float16"] | None = None
    """Run the denoiser under torch.autocast, as a mixed-precision trainer does."""
    deterministic: bool = False
    """One sample per forward pass, so that results agree bit for bit."""
    compile: bool = False
    """Compile the denoiser's repeated blocks. Recorded steps give exactly what the uncompiled model gives."""
    max_lora_rank: int = Field(default=64, ge=1)
    """The largest rank of an adapter under compile."""
    cuda_graphs: bool = True
    """With compile or deterministic on a GPU, replay small forward passes from CUDA graphs."""
    draft: Draft = Draft()
    """How rollouts with draft=True shorten the steps after their window. As a flag, stride=N,guided_steps=N."""
    offload: tuple[Literal["text_encoders", "idle_denoiser", "blocks"], ...] = ()
    """The parts of the model that stay in host memory, and move to the GPU only while they run."""
    parallel: Parallel = Parallel()
    """Spread each replica over N devices, by {weights: N} or {sequence: N}. As a flag, weights=N or sequence=N."""
    max_batch_size: int | None = Field(default=None, ge=1)
    """The most samples in a forward pass. By default chosen for the device and the image size."""

    lora_dirs: tuple[AbsolutePath, ...] = ()
    """Folders from which a request may load an adapter by path."""
    lora_path: AbsolutePath | None = None
    """An adapter to load at start-up, under the name "default"."""
    lora_scale: float = 1.0
    """The strength of the adapter in lora_path."""
    lora_backend: Literal["peft", "distill"] = "peft"
    """peft serves lora_path as an adapter. distill fuses it into the base weights."""
    max_cpu_loras: int = Field(default=8, ge=1)
    """Adapter versions that a replica caches."""
    max_device_lora_bytes: int = Field(default=4 * GiB, ge=1)
    """Bytes of adapters that a replica keeps on its accelerator."""
    prompt_cache_bytes: int = Field(default=512 * MiB, ge=0)
    """Bytes of prompt embeddings that a replica caches."""

    rewards: dict[Annotated[str, Field(pattern=REWARD_NAME)], ServedReward] = Field(default_factory=dict)
    """The rewards that a request may name: NAME: SPEC, or {spec, replicas, gpus, batch_size, timeout, per_group}."""

    gpus_per_replica: float | None = Field(default=None, ge=0)
    """GPUs that Ray reserves for each replica process, from 0 to 1. By default 1 if the cluster has any."""
    cpus_per_replica: float = Field(default=0.25, ge=0)
    """CPUs that Ray reserves for each replica process."""
    threads: int | None = Field(default=None, ge=1)
    """Torch threads per replica, or per rank. By default the host's cores are divided among them."""
    devices: tuple[Annotated[str, Field(pattern=r"^[0-9a-f]+/[^/]+$")], ...] = ()
    """Share GPUs that another job holds: "RAY_NODE_ID/GPU_ID" for each replica or rank, or "RAY_NODE_ID/cpu"."""
    worker_resources: dict[str, float] = Field(default_factory=dict)
    """Custom Ray resources that each replica asks for."""
    publisher_resources: dict[str, float] = Field(default={"node:__internal_head__": 0.001})
    """Ray resources that keep the publisher beside its state folder. By default, the head node."""

    api_key: SecretStr | None = Field(default=None, min_length=1)
    """The key for every route but /health and the live page's static files. By default $RLSERVE_API_KEY."""
    generate_key: SecretStr | None = Field(default=None, min_length=1)
    """A second key, which may only generate. By default $RLSERVE_GENERATE_KEY."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback without a key."""
    allowed_hosts: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9*_.-]{1,253}$")], ...] = ()
    """Further host names by which the service is reached, such as a proxy's, without ports. * is a wildcard."""

    max_samples: int = Field(default=4096, ge=1)
    """The most samples in one request."""
    max_pixels: int = Field(default=4096 * 4096, ge=1)
    """The most pixels in one image."""
    max_video_pixels: int = Field(default=1 << 28, ge=1)
    """The most pixels in all the frames of one video."""
    max_input_pixels: int = Field(default=1 << 26, ge=1)
    """The most pixels in one input image, before it is resized for the model."""
    max_input_images: int = Field(default=8, ge=0)
    """The most input images for one prompt."""
    max_steps: int = Field(default=1000, ge=1)
    """The most denoising steps that a request may ask for."""
    max_prompt_length: int = Field(default=32768, ge=1)
    """The most characters or token ids in one prompt."""
    max_trajectory_bytes: int = Field(default=4 * GiB, ge=1)
    """The most bytes of latents and images in one reply."""
    max_body_bytes: int = Field(default=128 * MiB, ge=1)
    """The most bytes in a JSON body."""
    max_adapter_bytes: int = Field(default=8 * GiB, ge=1)
    """The most bytes in one adapter."""
    max_adapters: int = Field(default=1024, ge=1)
    """The most names under which weights can be published at one time."""
    max_queued_samples: int = Field(default=8192, ge=1)
    """The most samples that may be waiting or running. A further request gets a 429."""
    max_queued_bytes: int = Field(default=4 * GiB, ge=1)
    """The most bytes that the replies to all waiting and running requests may have. A further request gets a 429."""

    startup_timeout: float = Field(default=1800, gt=0)
    """Seconds to wait for the replicas to load the model. The clock restarts while a download makes progress."""
    request_timeout: float = Field(default=1800, gt=0)
    """Seconds that a request may take, unless it says otherwise."""
    stall_timeout: float = Field(default=600, gt=0)
    """Seconds without a finished step after which a busy replica is replaced."""
    lease_seconds: float = Field(default=60, ge=1)
    """Seconds that a held version stays available after the client that held it has died."""

    @property
    def devices_by_node(self) -> dict[str, list[str]]:
        """The GPU ids of `devices`, or "cpu". A replica's ranks take neighbours in these lists."""
        nodes: dict[str, list[str]] = {}
        for node, device in (entry.split("/") for entry in self.devices):
            nodes.setdefault(node, []).append(device)
        return nodes

    @field_validator("offload", "allowed_hosts", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> ServeConfig:
        if self.max_replicas is None and self.replicas == 0:
            raise ValueError("replicas must be at least 1, or 0 with max_replicas to scale from zero")
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError(f"max_replicas ({self.max_replicas}) is below replicas ({self.replicas})")
        if self.lora_path is None and (self.lora_backend == "distill" or self.lora_scale != 1):
            raise ValueError("lora_scale and lora_backend apply to lora_path, which isn't set")
        changed = {name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default}
        if (delays := changed & {"upscale_delay", "downscale_delay"}) and self.max_replicas in (None, self.replicas):
            raise ValueError(f"{min(delays)} applies to autoscaling: set max_replicas above replicas, or leave it out")
        if "max_lora_rank" in changed and not self.compile:
            raise ValueError("max_lora_rank applies only with compile; without it any rank is served, so leave it out")
        if "max_trajectory_bytes" in changed and self.max_trajectory_bytes > self.max_queued_bytes:
            raise ValueError(
                f"max_trajectory_bytes is above max_queued_bytes ({self.max_queued_bytes:,}), which no reply can "
                "exceed: raise that too"
            )
        if self.compile and "blocks" in self.offload:
            raise ValueError("compiled blocks can't be moved on and off the device: choose compile or offload blocks")
        return self

    @model_validator(mode="after")
    def _can_be_placed(self) -> ServeConfig:
        gpus, ranks = self.gpus_per_replica or 0, self.parallel.ranks
        if gpus > 1:
            spread = "" if ranks > 1 else f", and parallel to {{weights: {math.ceil(gpus)}}} for a replica on several"
            raise ValueError(f"gpus_per_replica counts the GPUs of one process: set it to 1{spread}")
        if ranks > 1 and 0 < gpus < 1:
            raise ValueError(
                "with parallel, each rank needs a GPU of its own: set gpus_per_replica to 1, or 0 for CPUs"
            )
        if not self.devices:
            return self
        if self.max_replicas or gpus:
            raise ValueError("devices places the replicas, so it takes neither max_replicas nor gpus_per_replica")
        nodes = list(self.devices_by_node.values())
        if len({len(node) for node in nodes}) > 1:
            raise ValueError("devices must name equally many on each node")
        if (on_node := len(nodes[0])) % ranks:
            raise ValueError(
                f"a replica's {ranks} ranks share a node, and devices names {on_node} on each: name a multiple of "
                f"{ranks}, or set parallel to {{weights: {on_node}}}"
            )
        if len(self.devices) != self.replicas * ranks:
            whom = "replica" if ranks == 1 else "rank of each replica"
            raise ValueError(f"devices takes one entry for each {whom}: set replicas to {len(self.devices) // ranks}")
        for group in (node[first : first + ranks] for node in nodes for first in range(0, on_node, ranks)):
            if set(group) != {"cpu"} and ("cpu" in group or len(set(group)) < ranks):
                raise ValueError(f"devices gives one replica {', '.join(group)}: name a GPU of its own for each rank")
        return self

    @model_validator(mode="after")
    def _suits_parallel(self) -> ServeConfig:
        if self.parallel.ranks == 1:
            return self
        if self.compile:
            raise ValueError("compiled blocks can't wait for other ranks: choose compile or parallel")
        if moved := sorted(set(self.offload) - {"text_encoders"}):
            raise ValueError(
                f"offload {moved[0]} and parallel both decide where the denoiser lies: offload only text_encoders, "
                "and raise parallel's weights if the denoiser doesn't fit"
            )
        if self.lora_backend == "distill":
            raise ValueError("with parallel, an adapter can't be fused into the weights: use lora_backend peft")
        return self


Model = TypeVar("Model", bound=Strict)


def parse(kind: type[Model], values: Any, where: str = "") -> Model:
    """Validates settings or a request, with one readable error. `where` names the config that they came from."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = error.errors(include_input=False)
    message, param = explain(problems, kind)
    if where:
        raise ConfigError(f"{where}: {message}", param)
    too_large = problems[0].get("ctx", {}).get("max_length") == MAX_LENGTH
    raise (TooLargeError if too_large else kind.refused_with)(message, param)


def in_units(nbytes: float) -> str:
    return f"{nbytes / GiB:.1f} GiB" if nbytes >= GiB else f"{nbytes / MiB:.1f} MiB"


def token_place() -> str:
    """Where a user finds the token that Ray's dashboard asks for."""
    if "RAY_AUTH_TOKEN" in os.environ:
        return "$RAY_AUTH_TOKEN"
    return os.environ.get("RAY_AUTH_TOKEN_PATH", str(TOKEN_PATH))


def read_text(path: str | Path) -> str:
    """A text file as editors save them: UTF-8 with or without a BOM, or UTF-16 with one."""
    try:
        data = Path(path).read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} isn't UTF-8 (see byte {error.start}): save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML lets the last of two equal keys win, which would drop a setting silently.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        values = yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise ConfigError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path} must hold settings as `name: value` lines")
    return values or {}


def find_path(path: str, folder: Path) -> Path | None:
    """Finds a config's `path` beside the config or in the working directory. Finding two different ones is an error."""
    here = Path(path).expanduser()
    found = [each.absolute() for each in (folder / here, here) if each.exists()]
    if len(found) == 2 and not found[0].samefile(found[1]):
        raise ConfigError(
            f"{path} could be {found[0]}, beside the config, or {found[1]}, in the working directory: "
            "write its whole path, or run the command from the config's folder"
        )
    return found[0] if found else None
