"""The first rank's executor. It tells the other ranks what to run, and answers to the engine as one device would."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.diffusion.families import Family
from rlserve.diffusion.loading.identity import add_checksums
from rlserve.diffusion.models import check_parallel, load_for_replica
from rlserve.engine.executor import Executor, FamilyExecutor
from rlserve.engine.jobs import Row
from rlserve.engine.loop import Engine, StepEngine
from rlserve.engine.no_family import PipelineEngine, PipelineExecutor
from rlserve.engine.parallel.follower import Pass
from rlserve.engine.parallel.part import Outcome, Part
from rlserve.engine.parallel.sequence import RankLeftError
from rlserve.errors import ConfigError, RLServeError, UnavailableError, summary
from rlserve.weights.deltas import Run
from rlserve.weights.keys import DENOISER_PREFIXES, component
from rlserve.weights.models import denoiser_roots
from rlserve.weights.replacing import TensorReplacer
from rlserve.weights.value import Branches, Weights

Command = tuple[str, tuple[Any, ...]]  # a method of `Follower`, and its arguments
_SERVE: Command = "serve", ()


def lead(config: ServeConfig, device: torch.device, dtype: str, asleep: bool, meeting: str) -> Engine:
    """Loads the model on all ranks."""
    check_parallel(config)
    team = Team(Part(config, device, meeting, 0))
    try:
        family = team.load(getattr(torch, dtype), asleep)
        engine: Engine
        if isinstance(family, Family):
            engine = StepEngine(LeadingFamilyExecutor(team, family, config, device, dtype), config)
        else:
            engine = PipelineEngine(LeadingPipelineExecutor(team, family, config, device, dtype), config)
        team.start(engine.close)
    except BaseException:
        team.close()
        raise
    return engine.start()


class Team:
    """Runs one command at a time on all ranks. Any thread may call it."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self._link = part.link
        self._lock = threading.RLock()
        self._in_command = False

    def run(self, own: Callable[[], Any], commands: Sequence[Command]) -> list[Any]:
        """Does `own` while each further rank runs its command, and gives all their results.

        If any of that work fails, this raises its error once all ranks have ended theirs. They are then in step again.
        """
        with self._lock:
            for rank, command in enumerate(commands, start=1):
                self._link.send(rank, command)
            self._in_command = True
            try:
                outcomes: list[Outcome] = [self.part.attempt(own)]
            finally:
                self._in_command = False
            outcomes += [self._link.receive(rank) for rank in range(1, self._link.size)]
        results = [outcome.result for outcome in outcomes]
        errors = [outcome.error for outcome in outcomes if outcome.error is not None]
        outcomes.clear()
        try:
            if errors:
                raise min(errors, key=lambda error: isinstance(error, RankLeftError))
        finally:
            errors.clear()  # or this frame and the error would keep each other alive, with the activations
        return results

    def on_all(self, own: Callable[[], Any], name: str, *arguments: Any) -> list[Any]:
        return self.run(own, [(name, arguments)] * (self._link.size - 1))

    def load(self, dtype: torch.dtype, asleep: bool) -> Any:
        """The family, or the pipeline without one."""
        part, device = self.part, self._link.device
        place = devices.HOST if asleep else device
        ours, *others = self.on_all(partial(part.load, dtype, place), "load", dtype, torch.get_num_threads())
        for rank, theirs in enumerate(others, start=1):
            for what in (what for what in ours if theirs[what] != ours[what]):
                raise ConfigError(
                    f"ranks 0 and {rank} of this replica differ in {what} ({ours[what]} and {theirs[what]}), so their "
                    "results would differ: give them the same model files, kind of device and libraries",
                    "parallel",
                )
        family = load_for_replica(part.config, dtype, device, asleep, part.denoisers)
        part.shards.settle(place)
        part.shards.with_all_ranks = self._while_served
        return family

    def start(self, on_failure: Callable[[str], None]) -> None:
        self.on_all(lambda: None, "start")
        self._link.timeout = self.part.config.stall_timeout
        self._link.on_failure = on_failure

    def close(self) -> None:
        with self._lock, contextlib.closing(self._link), contextlib.suppress(UnavailableError):
            for rank in range(1, self._link.size):
                self._link.send(rank, None)

    def _while_served(self, fetch: Callable[[], None]) -> None:
        """Lets this rank run the denoiser outside a command too, as a family's `prefill` or a whole pipeline does."""
        with self._lock:
            if self._in_command:
                fetch()
            else:
                self.on_all(fetch, "serve")


class LeadingExecutor(Executor):
    """What changes for every engine: the weights' checksum, their replacement, and sleep and wake."""

    def __init__(self, team: Team, family: Any, config: ServeConfig, device: torch.device, dtype: str) -> None:
        self._team = team
        self._shards = team.part.shards
        super().__init__(family, config, device, dtype)
        usual, ours = self.manager.replacer, _TeamReplacer(denoiser_roots(family.pipeline), team)
        ours.originals, ours.on_progress = usual.originals, usual.on_progress
        self.manager.replacer = ours

    def sleep(self) -> None:
        self._team.on_all(partial(self._shards.move, super().sleep, devices.HOST), "sleep")
        devices.release_memory(self.device)  # the shards have only now let go of the denoisers' buffers there

    def wake(self) -> None:
        self._team.on_all(partial(self._shards.move, super().wake, self.device), "wake")

    def close(self) -> None:
        self._team.close()

    def _checksum(self, dtype: str) -> str:
        return add_checksums(self._team.on_all(partial(self._team.part.checksum, dtype), "checksum", dtype))


class LeadingPipelineExecutor(LeadingExecutor, PipelineExecutor):
    """The first rank makes every image, and the others only hold weights."""


class LeadingFamilyExecutor(LeadingExecutor, FamilyExecutor):
    """Divides each pass among the ranks: by its tokens where `sequence` allows that, and otherwise by its rows."""

    def __init__(self, team: Team, family: Family, config: ServeConfig, device: torch.device, dtype: str) -> None:
        super().__init__(team, family, config, device, dtype)
        self._ranks = config.parallel.ranks
        self._splits = config.parallel.sequence > 1 and not config.deterministic
        self._sent: set[str] = set()  # the digests of the adapters that the other ranks hold

    def is_exact(self, row: Row) -> bool:
        return not self._splits or row.records_next_step

    def _predict(self, rows: list[Row], may_capture: Callable[[], bool]) -> Tensor:
        self._send_adapters(rows)
        alone = partial(super()._predict, may_capture=may_capture)
        # Padded prompts need a mask, which diffusers gathers wrongly from ranks that have unequal numbers of tokens.
        if self.is_exact(rows[0]) or len({self.unpadded_shapes(row) for row in rows}) > 1:
            return self._by_rows(rows, alone)
        try:
            return self._by_tokens(rows, alone)
        except Exception as error:  # for one, diffusers refuses a prompt with fewer tokens than there are ranks
            if isinstance(error, RLServeError) or devices.is_out_of_memory(error):
                raise
            reason = summary(error)
        predictions = self._by_rows(rows, alone)  # raises if the fault is the request's
        self.on_fallback(f"some passes aren't split by tokens, since that failed with {reason}")
        return predictions

    def _by_tokens(self, rows: list[Row], alone: Callable[[list[Row]], Tensor]) -> Tensor:
        work = self._pass(rows, split=True)

        def own() -> Tensor:
            with self._team.part.splitting(self._team.part.denoisers[work.denoiser], True):
                return alone(rows)

        predictions = self._team.on_all(own, "predict", work)[0]
        self.counts["split_passes"] += 1
        return predictions

    def _by_rows(self, rows: list[Row], alone: Callable[[list[Row]], Tensor]) -> Tensor:
        """Each rank runs whole rows, as a replica of one device would. The first has one even if there is only one."""
        ends = [math.ceil(len(rows) * rank / self._ranks) for rank in range(self._ranks + 1)]
        ours, *theirs = (rows[start:end] for start, end in itertools.pairwise(ends))
        commands = [("predict", (self._pass(each, split=False),)) if each else _SERVE for each in theirs]
        own, *others = self._team.run(partial(alone, ours), commands)
        self.counts["forward_rows"] += len(rows) - len(ours)
        return torch.cat([own, *(devices.upload(each, self.device) for each in others if each is not None)])

    def _pass(self, rows: list[Row], split: bool) -> Pass:
        model = self.family.denoisers[self.denoiser_name(rows[0])]
        return Pass(
            family=type(self.family),
            denoiser=next(name for name, each in self._team.part.denoisers.items() if each is model),
            latents=torch.cat([row.model_input() for row in rows]),
            timesteps=torch.tensor([row.timestep for row in rows]),
            conditioning=[dict(row.conditioning) for row in rows],
            settings=rows[0].job.settings,
            stacks=[[each for each in row.job.stack_key if each[0] in self._sent] for row in rows],
            weights=self.manager.replacer.loaded,
            split=split,
        )

    def _send_adapters(self, rows: list[Row]) -> None:
        """The other ranks get an adapter at its first pass, and drop those that have left this rank's cache."""
        members = {weights.digest: weights for row in rows for weights, _ in row.job.stack}
        unsent = {digest: _on_denoisers(members[digest]) for digest in members.keys() - self._sent}
        new = {digest: branches for digest, branches in unsent.items() if branches is not None}
        kept = self._sent & set(self.cache.digests())
        if new or kept != self._sent:
            self._sent = kept
            self._team.on_all(lambda: None, "hold", kept, new)
            self._sent = kept | new.keys()


class _TeamReplacer(TensorReplacer):
    """Only the first rank has a version's buckets and the base's originals. The others get one tensor at a time."""

    def __init__(self, denoisers: Mapping[str, nn.Module], team: Team) -> None:
        super().__init__(denoisers)
        self._team = team

    def _read(self, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
        return self._team.part.shards.read(name)

    def _copy(self, name: str, value: Tensor, tensors: Mapping[str, Tensor]) -> None:
        self._team.on_all(partial(self._team.part.shards.write, name, value), "write", name)

    def _patch(self, name: str, deltas: list[list[Run]], tensors: Mapping[str, Tensor]) -> bool:
        return all(self._team.on_all(partial(self._team.part.shards.patch, name, deltas), "patch", name, deltas))


def _on_denoisers(weights: Weights) -> Branches | None:
    """The branches without those of the text encoders, which only the first rank has."""
    layers = tuple(layer for layer in weights.layers if component(layer.name) in DENOISER_PREFIXES)
    return Branches(layers, weights.branches.buffer) if weights.branches and layers else None
