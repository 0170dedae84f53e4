"""Running adapters on a model."""

import itertools
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from rlserve.errors import (
    AdapterError,
    CacheFullError,
    CacheInUseError,
    ConfigError,
    DeviceFullError,
    InvalidRequestError,
    TooLargeError,
)
from rlserve.lora.blocks import CompiledBlocks
from rlserve.lora.branch import ModelLayout, Segment, Site, fuse, joined
from rlserve.lora.staging import ComputeOptions, Slot, Slots, StagedAdapter, staged_bytes
from rlserve.lora.table import LayerTable, denoiser_roots
from rlserve.weights.replacing import TensorReplacer, check_parts, weights_key, whole_parts
from rlserve.weights.value import Adapter, listing


# MERGED: Whether a model can run an adapter. The publisher and the workers both ask here, so they can't disagree.
def check_adapter(
    adapter: Adapter,
    table: LayerTable,
    lora_dtype: torch.dtype | None,
    slot_rank: int | None,
    max_device_bytes: int | None,
) -> None:
    """Refuses an adapter that could never be activated under these settings."""
    table.check(adapter)
    widest = max(adapter.manifest, key=lambda layer: layer.rank, default=None)
    if slot_rank is not None and widest is not None and widest.rank > slot_rank:
        raise AdapterError(
            f"{widest.name} has rank {widest.rank}, but the compiled model has room for {slot_rank}: "
            "raise max_lora_rank",
            "max_lora_rank",
        )
    if max_device_bytes is not None and (size := staged_bytes(adapter.manifest, lora_dtype)) > max_device_bytes:
        raise TooLargeError(
            f"the adapter takes {size} bytes on the device, and the budget for adapters is {max_device_bytes}: "
            "raise max_device_lora_bytes, or use a lower rank or a narrower lora_dtype"
        )
    if lora_dtype == torch.float16:
        _check_float16_range(adapter)
    if adapter.whole is not None and not adapter.is_full:  # full weights come in the model's dtypes
        narrowed = (pair for pair in adapter.whole.tensors() if table.tensors.tensors[pair[0]].dtype == "float16")
        if names := [name for name, tensor in narrowed if _overflows_float16(tensor)]:
            raise AdapterError(f"{listing(names)} would overflow in the model's float16: serve bfloat16 or float32")


def check_stacks(rows: Sequence[Sequence[tuple[Adapter, float]]]) -> None:
    """Refuses stacks that no model could run in one batch."""
    for row in rows:
        for _, scale in row:
            check_scale(scale)
    parts = [whole_parts(adapter for adapter, _ in row) for row in rows]
    check_parts(parts[0])
    if len(set(map(weights_key, parts))) > 1:
        raise InvalidRequestError("the samples of a batch must all have the same whole tensors")


def check_scale(scale: float) -> None:
    if not math.isfinite(scale):
        raise InvalidRequestError(f"an adapter's scale must be finite, not {scale}", "scale")


def _check_float16_range(adapter: Adapter) -> None:
    layers = (layer for layer in adapter.manifest if any(_overflows_float16(adapter.tensor(x)) for x in layer.tensors))
    if names := [layer.name for layer in layers]:
        raise AdapterError(f"{listing(names)} would overflow in the lora_dtype float16: use bfloat16 or float32")


def _overflows_float16(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.float16 or not tensor.numel():
        return False
    return any(abs(float(end)) > torch.finfo(torch.float16).max for end in tensor.aminmax())


# MERGED: The adapters that a process keeps in host memory.
class AdapterCache:
    """A thread-safe LRU cache by digest, which never evicts an adapter that is pinned or in use.

    `check` may refuse an adapter before it displaces another. `on_drop` is called for each digest removed.
    """

    def __init__(
        self,
        size: int,
        check: Callable[[Adapter], None] = lambda adapter: None,
        on_drop: Callable[[str], None] = lambda digest: None,
    ) -> None:
        if size < 1:
            raise ConfigError(f"the adapter cache must hold at least one adapter, not {size}", "max_cpu_loras")
        self.size = size
        self.on_release: Callable[[], object] = lambda: None  # called when an adapter has lost its last user
        self._check = check
        self._on_drop = on_drop
        self._lock = threading.Lock()
        self._adapters: OrderedDict[str, Adapter] = OrderedDict()  # least recently used first
        self._users: Counter[str] = Counter()
        self._pinned: frozenset[str] = frozenset()
        self._discarded: set[str] = set()  # removed once their last user releases them

    def put(self, adapter: Adapter, *, acquire: bool = False) -> None:
        """Keep an adapter. Putting it again marks it as recently used, and cancels a deferred `discard`."""
        digest = adapter.digest
        if digest not in self:
            self._check(adapter)
        with self._lock_and_report_drops():
            if digest not in self._adapters:
                if len(self._adapters) >= self.size:
                    del self._adapters[self._next_to_evict()]
                self._adapters[digest] = adapter
            self._adapters.move_to_end(digest)
            self._discarded.discard(digest)
            if acquire:
                self._users[digest] += 1

    def acquire(self, digest: str) -> Adapter | None:
        """The adapter, which stays until the matching `release`; None if it isn't here."""
        with self._lock:
            if digest in self._adapters:
                self._adapters.move_to_end(digest)
                self._users[digest] += 1
            return self._adapters.get(digest)

    def release(self, digest: str) -> None:
        with self._lock_and_report_drops():
            self._users[digest] -= 1
            if self._users[digest] <= 0:
                del self._users[digest]
                if digest in self._discarded:
                    self._discarded.remove(digest)
                    del self._adapters[digest]
        if digest not in self._users:
            self.on_release()

    def has_room(self, digests: set[str]) -> bool:
        """Whether these adapters could all be put now."""
        with self._lock:
            fixed = self._users.keys() | (self._pinned & self._adapters.keys())
            return len(fixed | digests) <= self.size

    def set_pinned(self, digests: Iterable[str]) -> None:
        """Replace the pinned set. It may name adapters that are yet to come."""
        self._pinned = frozenset(digests)

    def discard(self, digest: str) -> None:
        """Drop an adapter, pinned or not, as soon as nobody uses it."""
        with self._lock_and_report_drops():
            if digest in self._users:
                self._discarded.add(digest)
            else:
                self._adapters.pop(digest, None)

    def digests(self) -> list[str]:
        with self._lock:
            return list(self._adapters)

    def adapters(self) -> list[Adapter]:
        with self._lock:
            return list(self._adapters.values())

    @property
    def nbytes(self) -> int:
        return sum(adapter.nbytes for adapter in self.adapters())

    def __contains__(self, digest: str) -> bool:
        with self._lock:
            return digest in self._adapters

    def _next_to_evict(self) -> str:
        unpinned = [digest for digest in self._adapters if digest not in self._pinned or digest in self._discarded]
        if not unpinned:
            raise CacheFullError(
                f"all {self.size} places in the adapter cache are pinned: unpin an adapter, or raise max_cpu_loras"
            )
        for digest in unpinned:
            if digest not in self._users:
                return digest
        raise CacheInUseError(
            f"all {self.size} adapters in the cache are pinned or in use: try again shortly, or raise max_cpu_loras"
        )

    @contextmanager
    def _lock_and_report_drops(self) -> Iterator[None]:
        with self._lock:
            before = set(self._adapters)
            yield
            dropped = before - self._adapters.keys()
        # Outside the lock: the listener takes its own, under which it also reads this cache.
        for digest in dropped:
            self._on_drop(digest)


# MERGED: Puts adapters on a model by digest: which are on the device, and which rows of a batch run which.
class Scaled(NamedTuple):
    adapter: Adapter
    scale: float


Stack = tuple[Scaled, ...]  # the adapters that one sample runs, in order; () is the base model


class LoRARuntime:
    """One thread activates adapters and runs the model. Any thread may use `cache`, `check` and `prepare`.

    Branches run in forward hooks, which only the layers of an active adapter have. So the model's module names,
    state dict and weights stay as they are, and the base model runs at its own speed. Only an adapter's whole tensors
    are copied into the model, for as long as it is active.
    """

    def __init__(
        self,
        pipeline: Any,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        max_cached_adapters: int,
        lora_dtype: torch.dtype | None,
        max_device_bytes: int | None,
        slot_rank: int | None,
        exact: bool,
    ) -> None:
        self.pipeline = pipeline
        self._layout = ModelLayout(pipeline)
        self._device = None if device is None else torch.device(device)
        self.dtype = dtype or self._layout.parameter.dtype
        self.max_device_bytes = max_device_bytes
        self.slot_rank = slot_rank
        self.cache = AdapterCache(max_cached_adapters, self.check, self._on_drop)
        concatenate = not exact and (self.dtype == torch.float32 or self.device.type == "cuda")
        # Compiled code hands each layer a new view of its input, so that layers can't tell that they share one.
        self._compute = ComputeOptions(lora_dtype, exact, concatenate, share=slot_rank is None)
        self.replacer = TensorReplacer(denoiser_roots(pipeline))
        self.peft_products = False  # while set, passes run as with `exact`
        self.blocks: CompiledBlocks | None = None  # once compiled
        self.slots: tuple[Slot, ...] = ()  # after `fix_addresses`: where the active adapters lie

        self._lock = threading.RLock()
        self._staged: OrderedDict[str, StagedAdapter] = OrderedDict()  # least recently used first
        self._rows: list[Stack] | None = [()]  # what is applied; None when the next `activate` must apply it again
        self._segments: tuple[Segment, ...] = ()
        self._hooks: dict[Site, Callable[[], None]] = {}
        self._slots: Slots | None = None
        self._offloaded = False

    @property
    def table(self) -> LayerTable:
        return self._layout.table

    @property
    def device(self) -> torch.device:
        return self._device or self._layout.parameter.device

    @property
    def device_bytes(self) -> int:
        """What the staged adapters count against `max_device_bytes`."""
        with self._lock:
            return sum(staged.nbytes for staged in self._staged.values())

    @property
    def mixes(self) -> bool:
        """Whether the samples of one batch may differ in adapter or scale, given the adapters now in the cache."""
        if self.slot_rank is not None:
            return False
        return not self._layout.unbatched or all(map(self._batched, self.cache.adapters()))

    def check(self, adapter: Adapter) -> None:
        """Refuse an adapter that could never be activated here."""
        check_adapter(adapter, self.table, self._compute.dtype, self.slot_rank, self.max_device_bytes)

    def can_share(self, adapters: Collection[Adapter]) -> bool:
        """Whether these adapters may be in one batch."""
        distinct = {adapter.digest: adapter for adapter in adapters}.values()
        if len(distinct) <= 1:
            return True
        if len({adapter.whole and adapter.whole.digest for adapter in distinct}) > 1:
            return False
        return self.can_mix_branches(distinct)

    def can_mix_branches(self, adapters: Collection[Adapter]) -> bool:
        """`can_share` for the members of stacks that are known to replace the same whole tensors."""
        distinct = {adapter.digest: adapter for adapter in adapters}.values()
        return self.slot_rank is None and all(map(self._batched, distinct)) and self._fit(distinct)

    def activate(self, rows: Sequence[tuple[Adapter, float] | None]) -> None:
        """`activate_stacks` for one (adapter, scale) in each entry, or None for the base model."""
        self.activate_stacks([() if row is None else (Scaled(*row),) for row in rows])

    def activate_stacks(self, rows: Sequence[Stack]) -> None:
        """Set the adapters of the passes to come, or raise and leave the previous ones.

        Give one entry for all samples, or one for each: a layer's input then holds that many rows along dim 0, once
        or several times over.
        """
        wanted = list(rows[:1] if rows and all(row == rows[0] for row in rows) else rows) or [()]
        with self._lock:
            self._refresh_layout()
            previous = self._rows
            if wanted == previous:
                return
            self._check_batch(wanted)
        try:
            self._change_to(wanted)
        except BaseException:
            if previous is not None and self._rows is None:
                self._change_to(previous)
            raise

    def replace_tensors(self, stack: Stack) -> None:
        """The part of `activate_stacks` that changes the model's weights. If it fails, they may be a mixture."""
        parts = whole_parts(adapter for adapter, _ in stack)
        if weights_key(parts) == self.replacer.loaded:
            return
        self._rows = None
        self.replacer.load(parts)  # slow, so without the lock, which other threads need to drop an adapter
        with self._lock:  # DoRA's gains came from the old weights
            for staged in self._staged.values():
                staged.forget_gains()
            if self._slots is not None:
                self._slots.outdate_gains()

    def prepare(self, adapter: Adapter) -> None:
        """Stage a cached adapter ahead of its first use, if the model is on its device and there is room."""
        digest = adapter.digest
        layout = self._layout
        device = self.device

        def should_stage() -> bool:
            on_device = not self._offloaded and layout is self._layout and layout.parameter.device.type == device.type
            needed = bool(adapter.manifest) and digest in self.cache and digest not in self._staged
            return on_device and needed and self._fit([adapter], self.device_bytes)

        with self._lock:
            if not should_stage():
                return
        staged = StagedAdapter(
            adapter, layout, self._compute, device
        )  # slow, so the model's thread mustn't wait for it
        with self._lock:
            if should_stage():
                self._staged[digest] = staged

    def offload(self) -> None:
        """Drop everything held on the device. The next `activate` brings back what it needs."""
        with self._lock:
            self._offloaded = True
            self._clear()

    def compile(self, **options: Any) -> None:
        """Compile the denoiser's repeated blocks, for ranks up to `slot_rank`. `options` go to `torch.compile`."""
        if self.slot_rank is None:
            raise ConfigError("compiling needs the largest rank to make room for: set max_lora_rank", "max_lora_rank")
        with self._lock:
            if self.blocks is None:
                self._refresh_layout()
                self.blocks = CompiledBlocks(self._layout, self._update, options)
                self._reapply()

    def fix_addresses(self) -> None:
        """From now on, activating an adapter copies it over the last one of its layout and scale. See `slots`."""
        with self._lock:
            self._slots = Slots(lambda each: StagedAdapter(each, self._layout, self._compute, self.device, True))
            self._reapply()

    def fuse(self, adapter: Adapter, scale: float = 1.0) -> None:
        """Merge an adapter into the base weights, for good."""
        check_scale(scale)
        with self._lock:
            self._refresh_layout()
            self.table.check(adapter)
            try:
                self.replacer.write_for_good(whole_parts([adapter]))
                fuse(adapter, self._layout, scale)
            finally:
                self._reapply()  # DoRA's gains came from the old weights

    def _change_to(self, rows: list[Stack]) -> None:
        self.replace_tensors(rows[0])
        with self._lock:
            self._apply(rows)

    def _apply(self, rows: list[Stack]) -> None:
        runs = [(row, len(list(run))) for row, run in itertools.groupby(rows)]
        adapters = {adapter.digest: adapter for stack, _ in runs for adapter, _ in stack}
        stacks = [[each for each in stack if not _is_neutral(*each)] for stack, _ in runs]
        used = [each for stack in stacks for each in stack]
        branches = [self._stage(adapter, keep=adapters).branches(scale) for adapter, scale in used]

        self._rows = None  # from here on, a failure has to be rolled back
        if self._slots is not None:
            self.slots = tuple(
                self._slots.load(place, adapter, scale, self._staged[adapter.digest])
                for place, (adapter, scale) in enumerate(used)
            )
            branches = [slot.branches for slot in self.slots]
        segments = []
        start = 0
        members = iter(branches)
        for stack, (_, count) in zip(stacks, runs, strict=True):
            if digests := tuple(adapter.digest for adapter, _ in stack):
                own = joined([next(members) for _ in stack])
                segments.append(Segment(digests, own, start, start + count, len(rows)))
            start += count
        sites = {site for segment in segments for site in segment.branches}
        self._set_hooks(sites if self.blocks is None else sites - self.blocks.sites)  # those have a hook for good
        self._segments = tuple(segments)
        self._rows = rows
        self._offloaded = False
        for digest in self._staged.keys() - adapters.keys() - set(self.cache.digests()):
            del self._staged[digest]

    def _check_batch(self, rows: list[Stack]) -> None:
        rows = [row for row, _ in itertools.groupby(rows)]
        adapters = {adapter.digest: adapter for adapter, _ in itertools.chain(*rows)}
        check_stacks(rows)
        for digest, adapter in adapters.items():
            if digest not in self._staged and digest not in self.cache:
                self.check(adapter)
        if len(rows) > 1 and (self.slot_rank is not None or not all(map(self._batched, adapters.values()))):
            raise InvalidRequestError("on this model, the samples of a batch must all have one adapter and scale")
        if not self._fit(adapters.values()):
            raise DeviceFullError(
                f"these {len(adapters)} adapters don't fit into {self.max_device_bytes} bytes together"
            )

    def _stage(self, adapter: Adapter, keep: Collection[str]) -> StagedAdapter:
        digest = adapter.digest
        if digest in self._staged and self._staged[digest].device != self.device:
            self._unstage(digest)
        if digest not in self._staged:
            for other in [other for other in self._staged if other not in keep]:
                if self._fit([adapter], self.device_bytes):
                    break
                self._unstage(other)
            self._staged[digest] = StagedAdapter(adapter, self._layout, self._compute, self.device)
        self._staged.move_to_end(digest)
        return self._staged[digest]

    def _unstage(self, digest: str) -> None:
        self._staged.pop(digest, None)
        if any(adapter.digest == digest for stack in self._rows or () for adapter, _ in stack):
            self._rows = None
        # A pass may be running for the batch's other samples, so their segments and the hooks stay.
        self._segments = tuple(segment for segment in self._segments if digest not in segment.digests)

    def _on_drop(self, digest: str) -> None:
        with self._lock:
            if digest not in self.cache:  # it may have been put back, and activated, since it was dropped
                self._unstage(digest)

    def _set_hooks(self, sites: set[Site]) -> None:
        for site in sites - self._hooks.keys():
            self._hooks[site] = site.attach(partial(self._update, site))
        for site in self._hooks.keys() - sites:
            self._hooks.pop(site)()

    def _update(self, site: Site, x: torch.Tensor, y: torch.Tensor) -> None:
        for segment in self._segments:
            segment.update(site, x, y, self.peft_products)

    def _clear(self) -> None:
        self._rows = None
        self._segments = ()
        self._set_hooks(set())
        self._staged.clear()
        self.slots = ()
        if self._slots is not None:
            self._slots.free()

    def _reapply(self) -> None:
        rows = self._rows
        self._clear()
        if rows is not None and self._layout.parameter.device.type == self.device.type:
            self._change_to(rows)

    def _refresh_layout(self) -> None:
        if not self._layout.outdated():
            return
        if self.blocks is not None:
            raise ConfigError("projections were fused or unfused on a compiled model: do that before `compile`")
        self._layout = ModelLayout(self.pipeline)
        self._reapply()

    def _batched(self, adapter: Adapter) -> bool:
        unbatched = self._layout.unbatched
        return not unbatched or unbatched.isdisjoint(layer.name for layer in adapter.manifest)

    def _fit(self, adapters: Collection[Adapter], used: int = 0) -> bool:
        """Whether the adapters fit into the device's budget together, when `used` bytes of it are taken."""
        sizes = (staged_bytes(adapter.manifest, self._compute.dtype) for adapter in adapters)
        return self.max_device_bytes is None or used + sum(sizes) <= self.max_device_bytes


def _is_neutral(adapter: Adapter, scale: float) -> bool:
    # As in PEFT, a scale of zero leaves DoRA's magnitudes in force.
    return not adapter.manifest or (scale == 0 and all(layer.magnitude is None for layer in adapter.manifest))
