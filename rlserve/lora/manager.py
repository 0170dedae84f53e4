"""vLLM-Omni's interface to adapters: integer ids, over a runtime that goes by digest."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from rlserve.errors import AdapterError, BusyError, InvalidRequestError
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import file_signature, read_adapter
from rlserve.lora.runtime import LoRARuntime
from rlserve.lora.table import LayerTable
from rlserve.weights.value import Weights


@dataclass(frozen=True)
class LoRARequest:
    """Asks for an adapter as vLLM's class of this name does. It may also carry the adapter in place of a path."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise InvalidRequestError(f"lora_int_id must be at least 1, not {self.lora_int_id}", "lora_int_id")
        if not self.lora_path and self.adapter is None:
            raise InvalidRequestError("a LoRARequest needs a lora_path or an adapter", "lora_path")


def adapter_of(request: Any, table: LayerTable | None = None) -> Adapter:
    """The adapter behind our request, vLLM's, or verl's subclass with `lora_tensors` and `peft_config`."""
    in_memory = (getattr(request, name, None) for name in ("adapter", "lora_tensors"))
    source = next((each for each in in_memory if each is not None), getattr(request, "lora_path", None) or None)
    if source is None:
        raise InvalidRequestError(f"expected a LoRARequest with a lora_path, not {type(request).__name__}", "lora_path")
    adapter = read_adapter(source, config=getattr(request, "peft_config", None), table=table)
    adapter.check_finite()
    return adapter


class _Loaded(NamedTuple):
    digest: str
    files: object  # as `_signature_of` saw them before they were read


class _Active(NamedTuple):
    id: int
    adapter: Weights
    scale: float


class DiffusionLoRAManager(LoRARuntime):
    """Loads, caches and applies LoRA adapters on a pipeline or a bare denoiser.

    `device` and `dtype` are the model's. Branches compute in `lora_dtype`, by default the adapter's own.
    `max_device_bytes` bounds the adapters kept on the device, and `slot_rank` is the largest rank that a compiled
    model takes. With `exact`, it uses PEFT's own products, so that the results agree bit for bit in any dtype.

    The methods that take ids are for one thread.
    """

    def __init__(
        self,
        pipeline: Any,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        max_cached_adapters: int = 1,
        lora_path: str | os.PathLike[str] | None = None,
        lora_scale: float = 1.0,
        *,
        lora_dtype: torch.dtype | None = None,
        max_device_bytes: int | None = None,
        slot_rank: int | None = None,
        exact: bool = False,
    ) -> None:
        super().__init__(pipeline, device, dtype, max_cached_adapters, lora_dtype, max_device_bytes, slot_rank, exact)
        self._entries: dict[int, _Loaded] = {}
        self._pinned: set[int] = set()
        self._active: _Active | None = None
        if lora_path is not None:
            path = os.fspath(lora_path)
            static_id = xxhash.xxh3_64_intdigest(path.encode()) >> 1 or 1
            self.set_active_adapter(LoRARequest("static", static_id, path), lora_scale)

    def set_active_adapter(self, lora_request: Any, lora_scale: float = 1.0) -> None:
        """Applies an adapter, loading it if need be; None restores the base model. A failure changes nothing."""
        if lora_request is None:
            self._switch(None)
        else:
            self._commit(lora_request.lora_int_id, *self._resolve(lora_request), lora_scale)

    def add_adapter(self, lora_request: Any) -> bool:
        """Loads an adapter without activating it. False if its id already stood for these very weights.

        New weights under the active id take effect at once.
        """
        adapter_id = lora_request.lora_int_id
        known = self._entries[adapter_id].digest if adapter_id in self.list_adapters() else None
        adapter, entry = self._resolve(lora_request)
        scale = self._active.scale if self._active is not None and self._active.id == adapter_id else None
        self._commit(adapter_id, adapter, entry, scale)
        return entry.digest != known

    def remove_adapter(self, adapter_id: int) -> bool:
        """Drops an adapter, even a pinned or active one. False if there is none with that id."""
        if adapter_id not in self.list_adapters():
            return False
        if self._active is not None and self._active.id == adapter_id:
            self._switch(None)
        self._pinned.discard(adapter_id)
        self._discard_if_unused(self._entries.pop(adapter_id).digest)
        return True

    def pin_adapter(self, adapter_id: int) -> bool:
        """Exempts an adapter from eviction. False if there is none with that id."""
        if adapter_id not in self.list_adapters():
            return False
        self._put(self._by_digest()[self._entries[adapter_id].digest])
        self._pinned.add(adapter_id)
        self._sync_pins()
        return True

    def list_adapters(self) -> list[int]:
        """The ids of the loaded adapters."""
        held = self._by_digest()
        self._entries = {key: entry for key, entry in self._entries.items() if entry.digest in held}
        return list(self._entries)

    def _resolve(self, request: Any) -> tuple[Weights, _Loaded]:
        """What the request stands for now. Files are read again only if they changed, carried tensors always."""
        files = _signature_of(request)
        entry = self._entries.get(request.lora_int_id)
        held = self._by_digest()
        if entry is not None and entry.digest in held and not getattr(request, "load_inplace", False):
            carried = getattr(request, "adapter", None)
            in_memory = carried is not None or getattr(request, "lora_tensors", None) is not None
            # If nothing exists at the path, the request means the adapter under its id. verl sends such requests.
            unchanged = files is None or (files == entry.files and getattr(request, "peft_config", None) is None)
            if (carried is not None and carried.digest == entry.digest) or (unchanged and not in_memory):
                return held[entry.digest], entry
        adapter = adapter_of(request, self.table)
        self.check(adapter)
        return adapter, _Loaded(adapter.digest, files)

    def _commit(self, adapter_id: int, adapter: Weights, entry: _Loaded, scale: float | None) -> None:
        """Registers the adapter, and activates it if given a scale. Nothing leaves the cache before that has worked."""
        previous = self._active
        old = self._entries.get(adapter_id)
        if scale is not None:
            self._switch(_Active(adapter_id, adapter, scale))
        if old is not None and old.digest != entry.digest:
            # The new weights take the place of the old, so the `put` can fail only if another id still holds those.
            del self._entries[adapter_id]
            self._discard_if_unused(old.digest)
        try:
            self._put(adapter)
        except BaseException:
            if old is not None:
                self._entries[adapter_id] = old
            self._sync_pins()
            self._switch(previous)
            raise
        self._entries[adapter_id] = entry
        self._sync_pins()

    def _put(self, adapter: Weights) -> None:
        """Caches an adapter. The active one is evicted last, and even then stays on the model until the next switch."""
        active = self._active
        if active is not None and self.cache.acquire(active.adapter.digest) is not None:
            try:
                with contextlib.suppress(BusyError):
                    self.cache.put(adapter)
            finally:
                self.cache.release(active.adapter.digest)
        self.cache.put(adapter)
        if active is not None and active.adapter.digest not in self.cache:
            self._switch(active)

    def _by_digest(self) -> dict[str, Weights]:
        adapters = self.cache.values() + ([] if self._active is None else [self._active.adapter])
        return {adapter.digest: adapter for adapter in adapters}

    def _switch(self, active: _Active | None) -> None:
        self.activate([None if active is None else (active.adapter, active.scale)])
        self._active = active

    def _discard_if_unused(self, digest: str) -> None:
        if all(entry.digest != digest for entry in self._entries.values()):
            self.cache.discard(digest)
        self._sync_pins()

    def _sync_pins(self) -> None:
        self.cache.set_pinned(entry.digest for key, entry in self._entries.items() if key in self._pinned)


def _signature_of(request: Any) -> object:
    """The signature of the files at the request's path. None only if there is nothing at that path."""
    path = getattr(request, "lora_path", None)
    if not path or not Path(path).expanduser().exists():
        return None
    try:
        return file_signature(path) or ()
    except AdapterError:  # reading it will say why
        return ()
