"""Running weights on a model: which it can take, which are cached or on the device, and which rows run which."""

import itertools
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache

from rlserve.errors import (
    AdapterError,
    CacheFullError,
    CacheInUseError,
    ConfigError,
    DeviceFullError,
    InvalidRequestError,
    TooLargeError,
    listing,
)
from rlserve.lora.blocks import CompiledBlocks
from rlserve.lora.branch import ModelSites, Segment, Site, fuse, joined
from rlserve.lora.staging import Slot, StagedAdapter, staged_bytes
from rlserve.lora.table import LayerTable
from rlserve.weights.models import denoiser_roots
from rlserve.weights.replacing import TensorReplacer, WeightsKey
from rlserve.weights.value import Weights, WholeTensors

_SLOTS_KEPT = 4  # the limit grows if more adapters than this are active at once


class Scaled(NamedTuple):
    weights: Weights
    scale: float


Stack = tuple[Scaled, ...]  # the weights that one sample runs, in order; () is the base model


class LoRARuntime:
    """One thread activates weights and runs the model. Any thread may use `cache`, `check` and `prepare`.

    Branches run in forward hooks, which only the layers of an active adapter have. So the model's module names,
    state dict and weights stay as they are, and the base model runs at its own speed. Only whole tensors are copied
    into the model, for as long as they are active.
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
        self._sites = ModelSites(pipeline)
        self._device = None if device is None else torch.device(device)
        self.dtype = dtype or self._sites.parameter.dtype
        self.max_cached_adapters = max_cached_adapters
        self.max_device_bytes = max_device_bytes
        self.slot_rank = slot_rank
        self.cache = WeightsCache(max_cached_adapters, self.check, self._on_drop)
        self._lora_dtype = lora_dtype
        self._exact = exact
        self.replacer = TensorReplacer(denoiser_roots(pipeline))
        self.peft_products = False  # while set, passes run as with `exact`
        self.blocks: CompiledBlocks | None = None  # once compiled
        self.slots: tuple[Slot, ...] = ()  # after `fix_addresses`: where the active adapters lie

        self._lock = threading.RLock()
        self._staged: OrderedDict[str, StagedAdapter] = OrderedDict()  # least recently used first
        self._rows: list[Stack] | None = [()]  # what is applied; None when the next `activate` must apply it again
        self._segments: tuple[Segment, ...] = ()
        self._hooks: dict[Site, Callable[[], None]] = {}
        self._fixed_addresses = False
        self._slots: LRUCache[Hashable, Slot] = LRUCache(_SLOTS_KEPT)  # for the shapes and scales that were used last

    @property
    def table(self) -> LayerTable:
        return self._sites.table

    @property
    def device(self) -> torch.device:
        return self._device or self._sites.parameter.device

    @property
    def device_bytes(self) -> int:
        """What the staged adapters count against `max_device_bytes`."""
        with self._lock:
            return sum(staged.nbytes for staged in self._staged.values())

    def check(self, weights: Weights) -> None:
        """Refuses weights that could never be activated here."""
        check_weights(weights, self.table, self._lora_dtype, self.slot_rank, self.max_device_bytes)

    def can_mix(self, members: Collection[Weights]) -> bool:
        """Whether different stacks of these members may share a batch, given that their `weights_key` is equal."""
        distinct = {each.digest: each for each in members}.values()
        return self._may_differ(distinct) and self._fit(distinct)

    def activate(self, rows: Sequence[tuple[Weights, float] | None]) -> None:
        """`activate_stacks` for one (weights, scale) in each entry, or None for the base model."""
        self.activate_stacks([() if row is None else (Scaled(*row),) for row in rows])

    def activate_stacks(self, rows: Sequence[Stack]) -> None:
        """Sets the weights of the passes to come, or raises and leaves the previous ones.

        Give one entry for all samples, or one for each: a layer's input then holds that many rows along dim 0, once
        or several times over.
        """
        wanted = list(rows[:1] if rows and all(row == rows[0] for row in rows) else rows) or [()]
        with self._lock:
            self._refresh_sites()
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
        if weights_key(stack) == self.replacer.loaded:
            return
        self._rows = None
        self.replacer.load(whole_parts(stack))  # slow, so without the lock, which other threads need to drop weights
        self.forget_gains()

    def forget_gains(self) -> None:
        """Call it after the model's weights were overwritten, since DoRA's gains came from the old ones."""
        with self._lock:
            for staged in self._staged.values():
                staged.forget_gains()
            for slot in self._slots.values():
                slot.digest = None

    def offload(self) -> None:
        """Drops everything held on the device. The next `activate` brings back what it needs."""
        with self._lock:
            self._rows = None
            self._segments = ()
            self._set_hooks(set())
            self._staged.clear()
            self.slots = ()
            self._slots.clear()

    def compile(self, **options: Any) -> None:
        """Compiles the denoiser's repeated blocks, for ranks up to `slot_rank`. `options` go to `torch.compile`."""
        if self.slot_rank is None:
            raise ConfigError("compiling needs the largest rank to make room for: set max_lora_rank", "max_lora_rank")
        with self._lock:
            if self.blocks is None:
                self._refresh_sites()
                self.blocks = CompiledBlocks(self._sites, self._update, options)
                self._reapply()

    def fix_addresses(self) -> None:
        """For CUDA graphs: from now on, an adapter is copied into the slot for its shapes and scale, to run there."""
        with self._lock:
            self._fixed_addresses = True
            self._reapply()

    def fuse(self, adapter: Weights, scale: float = 1.0) -> None:
        """Merges an adapter into the base weights, for good."""
        _check_scale(scale)
        with self._lock:
            self._refresh_sites()
            self.table.check(adapter)
            try:
                self.replacer.write_for_good([adapter.whole] if adapter.whole else [])
                fuse(adapter, self._sites, scale)
            finally:
                self._reapply()  # DoRA's gains came from the old weights

    def _change_to(self, rows: list[Stack]) -> None:
        self.replace_tensors(rows[0])
        with self._lock:
            self._apply(rows)

    def _apply(self, rows: list[Stack]) -> None:
        runs = [(row, len(list(run))) for row, run in itertools.groupby(rows)]
        members = {weights.digest: weights for stack, _ in runs for weights, _ in stack}
        stacks = [[each for each in stack if not _is_neutral(*each)] for stack, _ in runs]
        used = [each for stack in stacks for each in stack]
        branches = [self._stage(weights, keep=members).branches(scale) for weights, scale in used]

        self._rows = None  # from here on, a failure has to be rolled back
        if self._fixed_addresses:
            self.slots = tuple(self._load_slot(place, weights, scale) for place, (weights, scale) in enumerate(used))
            branches = [slot.branches for slot in self.slots]
        segments = []
        start = 0
        remaining = iter(branches)
        for stack, (_, count) in zip(stacks, runs, strict=True):
            if digests := tuple(weights.digest for weights, _ in stack):
                own = joined([next(remaining) for _ in stack])
                segments.append(Segment(digests, own, start, start + count, len(rows)))
            start += count
        sites = {site for segment in segments for site in segment.branches}
        self._set_hooks(sites if self.blocks is None else sites - self.blocks.sites)  # those have a permanent hook
        self._segments = tuple(segments)
        self._rows = rows
        for digest in self._staged.keys() - members.keys() - set(self.cache.digests()):
            del self._staged[digest]

    def _check_batch(self, rows: list[Stack]) -> None:
        rows = [row for row, _ in itertools.groupby(rows)]
        members = {weights.digest: weights for weights, _ in itertools.chain(*rows)}
        for _, scale in itertools.chain(*rows):
            _check_scale(scale)
        if len(set(map(weights_key, rows))) > 1:
            raise InvalidRequestError("the samples of a batch must all have the same whole tensors")
        for digest, weights in members.items():
            if digest not in self._staged and digest not in self.cache:
                self.check(weights)
        if len(rows) > 1 and not self._may_differ(members.values()):
            raise InvalidRequestError("on this model, the samples of a batch must all have one adapter and scale")
        if not self._fit(members.values()):
            raise DeviceFullError(
                f"these {len(members)} adapters don't fit into {self.max_device_bytes} bytes together"
            )

    def _stage(self, weights: Weights, keep: Collection[str]) -> StagedAdapter:
        digest = weights.digest
        if digest in self._staged and self._staged[digest].device != self.device:
            self._unstage(digest)
        if digest not in self._staged:
            for other in [other for other in self._staged if other not in keep]:
                if self._fit([weights], self.device_bytes):
                    break
                self._unstage(other)
            self._staged[digest] = StagedAdapter(weights, self._sites, self._lora_dtype, self.device, writable=False)
        self._staged.move_to_end(digest)
        return self._staged[digest]

    def _load_slot(self, place: int, weights: Weights, scale: float) -> Slot:
        """Copies staged weights into their slot. `place` tells apart the adapters that are active together."""
        if place >= self._slots.maxsize:
            kept, self._slots = self._slots, LRUCache(place + 1)
            self._slots.update(kept)
        key = place, weights.layers, scale, self.device
        if (slot := self._slots.get(key)) is None:
            storage = StagedAdapter(weights, self._sites, self._lora_dtype, self.device, writable=True)
            slot = self._slots[key] = Slot(storage, scale)
        slot.load(self._staged[weights.digest])
        return slot

    def _unstage(self, digest: str) -> None:
        self._staged.pop(digest, None)
        if any(weights.digest == digest for stack in self._rows or () for weights, _ in stack):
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
            segment.update(site, x, y, self._exact or self.peft_products)

    def _reapply(self) -> None:
        rows = self._rows
        self.offload()
        if rows is not None and self._sites.parameter.device.type == self.device.type:
            self._change_to(rows)

    def _refresh_sites(self) -> None:
        if not self._sites.outdated():
            return
        if self.blocks is not None:
            raise ConfigError("projections were fused or unfused on a compiled model: do that before `compile`")
        self._sites = ModelSites(self.pipeline)
        self._reapply()

    def _may_differ(self, members: Collection[Weights]) -> bool:
        """Whether the samples of one batch may run different ones of these members, or at different scales."""
        unbatched = self._sites.unbatched
        adapted = (layer.name for weights in members for layer in weights.layers)
        return self.slot_rank is None and (not unbatched or unbatched.isdisjoint(adapted))

    def _fit(self, members: Collection[Weights], used: int = 0) -> bool:
        """Whether their branches fit into the device's budget together, when `used` bytes of it are taken."""
        sizes = (staged_bytes(each.layers, self._lora_dtype) for each in members)
        return self.max_device_bytes is None or used + sum(sizes) <= self.max_device_bytes


@dataclass(eq=False)
class WeightsCache:
    """The weights in host memory: a thread-safe LRU cache by digest, which evicts none that are pinned or in use."""

    size: int
    check: Callable[[Weights], None] = lambda weights: None  # may refuse weights before they displace others
    # Called for each digest removed, outside the lock: the listener takes its own, under which it reads this cache.
    on_drop: Callable[[str], None] = lambda digest: None

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ConfigError(f"the adapter cache must hold at least one adapter, not {self.size}", "max_cpu_loras")
        self.on_release: Callable[[], object] = lambda: None  # called when weights have lost their last user
        self._lock = threading.Lock()
        self._cached: OrderedDict[str, Weights] = OrderedDict()  # least recently used first
        self._users: Counter[str] = Counter()
        self._pinned: frozenset[str] = frozenset()
        self._discarded: set[str] = set()  # removed once their last user releases them

    def put(self, weights: Weights, *, acquire: bool = False) -> None:
        """Keeps weights. Putting them again marks them as recently used, and cancels a deferred `discard`."""
        digest = weights.digest
        if digest not in self:
            self.check(weights)
        evicted = None
        with self._lock:
            if digest not in self._cached and len(self._cached) >= self.size:
                evicted = self._next_to_evict()
                del self._cached[evicted]
            self._cached.setdefault(digest, weights)
            self._cached.move_to_end(digest)
            self._discarded.discard(digest)
            if acquire:
                self._users[digest] += 1
        if evicted is not None:
            self.on_drop(evicted)

    def acquire(self, digest: str) -> Weights | None:
        """The weights, which stay until the matching `release`; None if they aren't here."""
        with self._lock:
            if digest in self._cached:
                self._cached.move_to_end(digest)
                self._users[digest] += 1
            return self._cached.get(digest)

    def release(self, digest: str) -> None:
        with self._lock:
            self._users[digest] -= 1
            if self._users[digest] <= 0:
                del self._users[digest]
            if dropped := digest in self._discarded and digest not in self._users:
                self._discarded.remove(digest)
                del self._cached[digest]
        if dropped:
            self.on_drop(digest)
        if digest not in self._users:
            self.on_release()

    def has_room(self, digests: set[str]) -> bool:
        """Whether these weights could all be put now."""
        with self._lock:
            fixed = self._users.keys() | (self._pinned & self._cached.keys())
            return len(fixed | digests) <= self.size

    def set_pinned(self, digests: Iterable[str]) -> None:
        """Replaces the pinned set. It may name weights that are yet to come."""
        self._pinned = frozenset(digests)

    def discard(self, digest: str) -> None:
        """Drops weights, pinned or not, as soon as nobody uses them."""
        with self._lock:
            if digest in self._users:
                self._discarded.add(digest)
                return
            dropped = self._cached.pop(digest, None) is not None
        if dropped:
            self.on_drop(digest)

    def digests(self) -> list[str]:
        with self._lock:
            return list(self._cached)

    def values(self) -> list[Weights]:
        with self._lock:
            return list(self._cached.values())

    def __contains__(self, digest: str) -> bool:
        with self._lock:
            return digest in self._cached

    def _next_to_evict(self) -> str:
        unpinned = [digest for digest in self._cached if digest not in self._pinned or digest in self._discarded]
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


def check_weights(
    weights: Weights,
    table: LayerTable,
    lora_dtype: torch.dtype | None,
    slot_rank: int | None,
    max_device_bytes: int | None,
) -> None:
    """Refuses weights that could never be activated. The publisher and the workers both call it, so they agree."""
    table.check(weights)
    widest = max(weights.layers, key=lambda layer: layer.rank, default=None)
    if slot_rank is not None and widest is not None and widest.rank > slot_rank:
        raise AdapterError(
            f"{widest.name} has rank {widest.rank}, but the compiled model has room for {slot_rank}: "
            "raise max_lora_rank",
            "max_lora_rank",
        )
    if max_device_bytes is not None and (size := staged_bytes(weights.layers, lora_dtype)) > max_device_bytes:
        raise TooLargeError(
            f"the adapter takes {size} bytes on the device, and the budget for adapters is {max_device_bytes}: "
            "raise max_device_lora_bytes, or use a lower rank or a narrower lora_dtype"
        )
    narrowed_layers = weights.branch_tensors() if lora_dtype == torch.float16 else ()
    if names := [layer.name for layer, tensors in narrowed_layers if any(map(_overflows_float16, tensors))]:
        raise AdapterError(f"{listing(names)} would overflow in the lora_dtype float16: use bfloat16 or float32")
    if not weights.full:  # full weights come in the model's dtypes
        narrowed = (pair for pair in weights.whole_tensors() if table.tensors.tensors[pair[0]].dtype == "float16")
        if names := [name for name, tensor in narrowed if _overflows_float16(tensor)]:
            raise AdapterError(f"{listing(names)} would overflow in the model's float16: serve bfloat16 or float32")


def whole_parts(stack: Stack) -> list[WholeTensors]:
    """What a stack replaces in the denoiser. Full weights come first, since an adapter's tensors go over them."""
    return sorted((each.whole for each, _ in stack if each.whole), key=lambda part: (not part.full, part.digest))


def weights_key(stack: Stack) -> WeightsKey:
    """Equal for stacks that run on the same denoiser weights. Refuses one in which a member would undo another."""
    parts = whole_parts(stack)
    if sum(part.full for part in parts) > 1:
        raise InvalidRequestError("a stack takes only one member that is full weights", "lora")
    replaced = Counter(name for part in parts if not part.full for name in part.shapes)
    if twice := sorted(name for name, count in replaced.items() if count > 1):
        raise InvalidRequestError(
            f"two adapters of the stack each replace {listing(twice)}, so they can't run together", "lora"
        )
    return tuple(part.digest for part in parts)


def _check_scale(scale: float) -> None:
    if not math.isfinite(scale):
        raise InvalidRequestError(f"an adapter's scale must be finite, not {scale}", "scale")


def _overflows_float16(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.float16 or not tensor.numel():
        return False
    return any(abs(float(end)) > torch.finfo(torch.float16).max for end in tensor.aminmax())


def _is_neutral(weights: Weights, scale: float) -> bool:
    # As in PEFT, a scale of zero leaves DoRA's magnitudes in force.
    return not weights.layers or (scale == 0 and all(layer.magnitude is None for layer in weights.layers))
