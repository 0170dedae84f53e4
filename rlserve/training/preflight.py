"""The checks at the start of a job, which refuse what would otherwise fail late or train wrongly.

`check_job` needs only the config, the prompt files and the model's configs. The other checks need first samples.
"""

import contextlib
import copy
import importlib.util
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

import rlserve
from rlserve.config import ServeConfig, parse
from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.families import family_class
from rlserve.diffusion.models import inspect_model, open_model
from rlserve.diffusion.plan import Plan, make_plan, with_defaults
from rlserve.diffusion.request import ImageRequest, RolloutRequest, by_group
from rlserve.diffusion.settings import Profile, Sampling
from rlserve.errors import ConfigError, InvalidRequestError, TooLargeError
from rlserve.lora.table import LayerTable
from rlserve.prompt_columns import refuse_pictures
from rlserve.protocol.messages import check_name
from rlserve.training.config import TrainConfig
from rlserve.training.curriculum import Curriculum, PromptRow, with_input_images
from rlserve.training.model import Denoisers, make_optimizer, names_its_denoisers
from rlserve.training.resuming import INPUT_IMAGES, Saved, guidance_in_effect, held_out_fingerprint
from rlserve.weights.keys import component

log = logging.getLogger("rlserve")


def check_job(config: TrainConfig, curriculum: Curriculum, ranks: int, saved: Saved) -> None:
    """Refuses now what would otherwise fail after minutes of loading, or only at the end."""
    check_sizes(config, ranks)
    _check_optimizer(config, may_shard=ranks > 1 and config.shard is not False)
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"trackers: {name} isn't installed: install the extra rlserve[{name}]", "trackers")
    check_name(config.name)
    if config.ema:
        check_name(config.ema_name)
    if config.evaluation or config.lora.start_from:
        check_name(config.scratch_name)
    if config.lora.under:
        check_name(config.under_name)
    profile, table = inspect_model(config.model, config.revision)
    if profile.prompted and config.prompts is None:
        raise ConfigError(f"prompts: {config.model} needs a file of prompts", "prompts")
    if profile.prompted and config.evaluation and config.evaluation.prompts is None:
        raise ConfigError(f"evaluation.prompts: {config.model} needs a file of prompts", "evaluation")
    _check_trained(config, profile, table)
    if config.shard is True and ranks > 1 and table.tensors.refusal:
        raise ConfigError(
            f"shard: {config.model} is quantised, and such weights can't be sharded: write false", "shard"
        )
    if not (profile.prompted and profile.negatives):
        curriculum.drop_row_negatives()
    curriculum.use_settings(guidance_in_effect(config, curriculum, profile, saved))
    _find_input_images(config, curriculum, profile, saved)
    _check_requests(config, curriculum, profile)
    if any(entry.served for entry in config.all_rewards.values()):
        # A row that can't travel to the service would stop the job when it is drawn, and again at every resume.
        for row in curriculum.all_rows:
            with _blaming("prompts", config, f"the other columns of {row.prompt!r:.60}: "):
                parse(RolloutRequest, {"metadata": [row.metadata]})


def largest_plan(config: TrainConfig, curriculum: Curriculum) -> Plan:
    """One sample of the rollouts' size, from the row with the most input pixels. Call it after `check_job`."""
    row = max(curriculum.rows, key=lambda row: (len(row.images), sum(math.prod(each.size) for each in row.images)))
    limits = config.serve_config()
    profile = with_defaults(inspect_model(config.model, config.revision)[0], limits)
    return make_plan(parse(RolloutRequest, curriculum.single_sample(row)), profile, limits)


def describe_cut_prompts(config: TrainConfig, curriculum: Curriculum, sampling: Sampling) -> list[str]:
    """A line of warning for each kind of prompt that is too long for the model's text encoders."""
    try:
        with open_model(config.model, config.revision) as checkpoint:
            family = checkpoint.without_weights()
    except ConfigError as error:  # a trainer that only connects may lack the tokenizers' packages
        return [f"The prompts that are too long for the model weren't counted: {error}"]
    lines = []
    for kind, rows in (("", curriculum.rows), ("held-out ", curriculum.held_out)):
        for column in ("prompt", "negative_prompt"):
            texts = Counter((getattr(row, column), tuple(image.size for image in row.images)) for row in rows)
            if cut := [(text, sizes) for text, sizes in texts if text and family.truncates(text, sampling, sizes)]:
                advice = ", or raise rollout.max_sequence_length" if sampling.max_sequence_length else ""
                lines.append(
                    f"{sum(texts[each] for each in cut)} of {len(rows)} {kind}{column.replace('_', ' ')}s are cut "
                    f"short, such as {cut[0][0]!r:.60}. The model doesn't see their ends: shorten them{advice}"
                )
    return lines


def check_denoisers_train(model: Denoisers, sample: rlserve.Batch, config: TrainConfig) -> int:
    """A denoiser learns only at the steps that it takes. Gives the first of those that the job trains at.

    `sample` has the rollouts' full schedule.
    """
    family = family_class(sample.settings.family)
    taken_by = [family.denoiser_at(timestep, sample.settings) for timestep in sample.schedule.timesteps]
    trained_steps = config.algorithm_class.trained_steps(config)
    reached = {taken_by[step] for step in trained_steps}
    for name in model:
        if name not in reached:
            steps = [step for step, each in enumerate(taken_by) if each == name]
            problem = f"{name} takes the steps {steps} and the job trains at {list(trained_steps)}"
            if reached.isdisjoint(model):
                section, setting = ("full", "full") if config.full else ("lora", "lora.denoisers")
                raise ConfigError(f"{problem}, so nothing would be learnt: change those, or {setting}", section)
            log.warning("%s, so it stays as it is", problem)
    return min(step for step in trained_steps if taken_by[step] in model)


def check_agreement(model: Any, batch: rlserve.Batch, max_gap: float) -> None:
    """Checks a job's first samples. Different weights are always an error, and so is a gap above `max_gap`."""
    report = rlserve.check_parity(model, batch)
    causes = " ".join(report.causes.values())
    if report.causes.keys() & {"adapter", "full_weights", "base_weights"}:
        raise ConfigError(f"the service doesn't suit this job: {causes}")
    if report.gap > max_gap:
        raise ConfigError(
            f"the service doesn't suit this job: its log-probs differ from the trainer's by {report.gap:.1e}, "
            f"and this algorithm and clip range allow {max_gap:.1e}. Likely cause: {causes}"
        )
    if not report:
        log.warning("%s", report)


def check_sizes(config: TrainConfig, ranks: int) -> None:
    rollout, minibatches = config.rollout, config.update.minibatches
    if rollout.groups % ranks:
        raise ConfigError(
            f"rollout.groups is {rollout.groups}, which {ranks} ranks can't share equally: "
            f"set rollout.groups={(rollout.groups // ranks + 1) * ranks}",
            "rollout",
        )
    groups = rollout.groups // ranks
    count, unit = (groups, "pairs") if config.algorithm_class.pairs else (groups * rollout.n, "samples")
    if rollout.branches:  # a tree's samples share steps, so a minibatch takes all of them
        count, unit = groups, "trees"
    if count < minibatches:
        raise ConfigError(
            f"update.minibatches is {minibatches}, but a rank has only {count} {unit}: set update.minibatches={count}",
            "update",
        )


def rank_counts(config: TrainConfig, most: int) -> list[int]:
    """The values of `ranks` up to `most` that divide the job's groups, and give its replicas whole sets of devices."""
    step = config.serve_config().parallel.ranks if "replicas" not in config.service else 1
    return [count for count in range(step, most + 1, step) if config.rollout.groups % count == 0]


def _check_optimizer(config: TrainConfig, may_shard: bool) -> None:
    """Takes a step on a small weight. A checkpoint holds only tensors, and a shard is some rows of a weight."""
    weight = torch.ones(2, 3, requires_grad=True)
    weight.grad = torch.ones(2, 3)
    optimizer = make_optimizer(config, [weight])
    groups = copy.deepcopy(optimizer.state_dict()["param_groups"])
    optimizer.step()
    state, name = optimizer.state[weight].values(), f"update.optimizer: {config.update.optimizer.kind}"
    if not all(map(torch.is_tensor, state)) or repr(optimizer.state_dict()["param_groups"]) != repr(groups):
        raise ConfigError(f"{name} keeps state that isn't a tensor in its `state`, so a run couldn't resume", "update")
    if may_shard and any(each.shape not in ((), weight.shape) for each in state):
        raise ConfigError(f"{name} has state of another shape than the weights: set shard: false", "update")


def _check_trained(config: TrainConfig, profile: Profile, table: LayerTable) -> None:
    section, setting = ("full", "full") if config.full else ("lora", "lora.denoisers")
    if config.denoisers and not names_its_denoisers(profile):
        advice = "write true" if config.full else "leave this out"
        raise ConfigError(f"{setting}: {config.model} has only one denoiser, so {advice}", section)
    for denoiser in config.denoisers or ():
        if component(f"{denoiser}.") not in map(component, table.layers):
            raise ConfigError(f"{setting}: {config.model} has no {denoiser}", section)
    if (config.full or config.lora.modules_to_save) and table.tensors.refusal:
        raise ConfigError(f"{section}: {config.model} is quantised, so none of its own weights can be trained", section)
    if config.full:
        return
    for module in config.lora.modules_to_save:
        if not any(f".{module}." in f".{name}" for name in table.tensors.tensors):
            raise ConfigError(
                f"lora.modules_to_save: no module with weights has a name that ends in {module!r}", "lora"
            )
    layers = [f".{name}" for name in table.layers if not name.startswith("text_encoder")]
    for target in () if config.lora.start_from else config.lora.targets:  # PEFT ignores one that matches nothing
        if not any(name.endswith(f".{target}") for name in layers):
            raise ConfigError(f"lora.targets: no linear or convolution layer's name ends in {target!r}", "lora")


def _find_input_images(config: TrainConfig, curriculum: Curriculum, profile: Profile, saved: Saved) -> None:
    """Attaches the rows' input images, or refuses them if the model takes none.

    If a resumed run has trained without them, they stay metadata for the rewards.
    """
    held_out_file = config.evaluation.prompts if config.evaluation else None
    for rows, file, began_without in (
        (curriculum.rows, config.prompts, saved and INPUT_IMAGES not in saved),
        (curriculum.held_out, held_out_file, saved.get("evaluation.prompts") == held_out_fingerprint(curriculum)),
    ):
        if file is None:
            continue
        if profile.max_input_images and not began_without:
            rows[:] = with_input_images(rows, file, strict=not saved)
            continue
        try:
            for row in rows:
                refuse_pictures(f"{file}, {row.prompt!r:.60}", row.metadata, file.parent, config.model)
        except ConfigError:
            if not began_without:
                raise
            log.warning("%s names pictures. This run began without them as input images, and goes on that way", file)


def _check_requests(config: TrainConfig, curriculum: Curriculum, profile: Profile) -> None:
    algorithm = config.algorithm_class
    if algorithm.flow_only and profile.schedule != "flow":
        raise ConfigError(f"{config.algorithm} needs a flow model, which {config.model} isn't: use grpo", "algorithm")
    if config.rollout.ending_steps and profile.schedule != "flow":
        raise ConfigError(f"rollout.ending_steps needs a flow model, which {config.model} isn't", "rollout")
    limits = config.serve_config()
    profile = with_defaults(profile, limits)

    def parsed(options: dict[str, Any]) -> RolloutRequest:
        return parse(RolloutRequest, {key: value for key, value in options.items() if key != "metadata"})

    if profile.max_input_images:
        _check_input_images("prompts", curriculum.rows, config, profile, limits)
        _check_input_images("evaluation.prompts", curriculum.held_out, config, profile, limits)
    with _blaming("rollout", config):
        sampling = make_plan(by_group(parsed(curriculum.rollout(0)))[0], profile, limits).sampling
        if (trained := config.update.guidance_scale) is not None:
            if sampling.guidance_scale is None:
                raise InvalidRequestError(f"{profile.family} has no guidance_scale for update.guidance_scale to change")
            unguided = family_class(profile.family).guided_above
            if unguided is not None and sampling.guidance_scale <= unguided < trained:
                raise InvalidRequestError("it samples without guidance, so update.guidance_scale can't turn that on")
        if algorithm.samplers and sampling.sampler not in algorithm.samplers:
            raise InvalidRequestError(f"{config.algorithm} needs the sampler {' or '.join(algorithm.samplers)}")
    for rows in filter(None, (curriculum.rows, curriculum.held_out)):  # the first step draws only some of them
        for row in (
            max(rows, key=lambda row: len(row.prompt)),
            max(rows, key=lambda row: len(row.negative_prompt or "")),
        ):
            with _blaming("prompts", config, f"the row {row.prompt!r:.60}: "):
                make_plan(parsed(curriculum.single_sample(row)), profile, limits)
    with _blaming("grid", config):
        make_plan(parsed(curriculum.grid()), profile, limits)
    if config.evaluation:
        with _blaming("evaluation", config):
            make_plan(by_group(parsed(next(curriculum.evaluation())))[0], profile, limits)


def _check_input_images(
    setting: str, rows: Sequence[PromptRow], config: TrainConfig, profile: Profile, limits: ServeConfig
) -> None:
    """Every row's images must suit the model, and give one size of output, since a batch has one."""
    outputs: dict[str, str] = {}
    if not profile.mixes_inputs and len({bool(row.images) for row in rows}) > 1:
        without = next(row.prompt for row in rows if not row.images)
        raise ConfigError(
            f"{setting}: the row {without!r:.60} has no input image while others do, and {config.model} can't "
            "sample both in one batch: give every row one, or none",
            setting.partition(".")[0],
        )
    for sizes, row in {tuple(image.size for image in row.images): row for row in rows}.items():
        blank = [InputImage(np.zeros((3, *size), np.uint8)) for size in sizes]
        options = config.rollout.image_options() | {"prompts": row.prompt, "input_images": [blank]}
        with _blaming(setting, config, f"the row {row.prompt!r:.60}: "):
            sampling = make_plan(parse(ImageRequest, options), profile, limits).sampling
            outputs[f"{sampling.width}x{sampling.height}"] = row.prompt
    if len(outputs) > 1:
        examples = ", ".join(f"{size} for {prompt!r:.60}" for size, prompt in list(outputs.items())[:2])
        raise ConfigError(
            f"{setting}: the rows' images give outputs of {len(outputs)} sizes ({examples}), and a job has one: "
            "set rollout.height and rollout.width",
            "rollout",
        )


@contextlib.contextmanager
def _blaming(section: str, config: TrainConfig, where: str = "") -> Iterator[None]:
    """Reports a refused request as an error in `section` of the config."""
    try:
        yield
    except (InvalidRequestError, TooLargeError) as error:
        if not (config.connect and isinstance(error, TooLargeError)):  # a running service has limits of its own
            raise ConfigError(f"{section}: {where}{error}", section) from None
