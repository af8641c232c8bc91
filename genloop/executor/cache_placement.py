"""Decides which cache each sequence is in, and makes a runner for each cache.

On the CPU one cache serves all, since pages that are never written take no memory. On CUDA a row costs its whole
capacity, so there is a cache for each tier of lengths. A device that cannot bind part of a buffer has a cache for each
sequence. If its shapes are static too, those caches come in tiers, and one that is idle serves the next sequence along
with its captured graphs. A graph with LoRA inputs is another decoder, and has caches of its own.
"""

import enum
import functools
import itertools
import weakref
from collections.abc import Iterable, Sized
from typing import NamedTuple

from genloop.executor.alternating import AlternatingRunner
from genloop.executor.bindings import CacheBindings, cache_tensors
from genloop.executor.capture import CapturePolicy
from genloop.executor.conditioning import Conditioning
from genloop.executor.packed import PackedRunner
from genloop.executor.padded import PaddedRunner
from genloop.executor.runner import Runner
from genloop.executor.static import StaticRunner
from genloop.kv.cache import Cache, Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.loading.decoder import Decoder
from genloop.manifest import PLACES
from genloop.runtime.device import Device
from genloop.runtime.stage import Binding

FIRST_TIER = 1024  # tokens; each further tier holds four times as many, or twice as many with static shapes


class Route(enum.Enum):
    """How the cache reaches the graph. The self-check picks one when the model is loaded."""

    CAPTURED = "graph capture"  # as SHARED, and decode steps replay a captured graph
    SHARED = "a shared cache"  # past and present are one buffer on the device
    ALTERNATING = "two alternating buffers"  # for a graph that concatenates
    COPYING = "a cache that is copied at each pass"  # as ALTERNATING, with the buffers on the host


class _Home(NamedTuple):
    tier: int
    runner: Runner


class CachePlacement:
    def __init__(self, decoder: Decoder, route: Route) -> None:
        self._decoder = decoder
        self._route = route
        self.device = Device() if route is Route.COPYING else decoder.stage.device  # of the caches and the logits
        self._is_static = self.device.has_static_shapes
        self._capture = None
        if route is Route.CAPTURED:
            self._capture = CapturePolicy[Binding](decoder.stage.release_graph, permanent=self._is_static)
        self.queues: weakref.WeakSet[Sized] = weakref.WeakSet()  # while one has members, idle caches keep their memory
        self.main_runner = self._new_runner(decoder)
        self._tiers = {(decoder, 0): self.main_runner}
        self._static_runners: dict[tuple[Decoder, int], list[Runner]] = {}  # by tier, idle or not
        self._homes: weakref.WeakKeyDictionary[Slot, _Home] = weakref.WeakKeyDictionary()  # not kept on the CPU

    @property
    def runners(self) -> set[Runner]:
        static = itertools.chain(*self._static_runners.values())
        return {*self._tiers.values(), *static, *(home.runner for home in self._homes.values())}

    def place(self, slot: Slot, conditioning: Conditioning, length: int = 0) -> Runner:
        """Moves the slot, if need be, to a cache with room for `length` tokens. Returns that cache's runner."""
        decoder = conditioning.adapter.decoder if conditioning.adapter else self._decoder
        if self.device.pages_are_lazy:
            return self._runner_of_tier(decoder, 0)
        home = self._homes.get(slot)
        if not self.device.has_views and not self._is_static:
            if home is None:
                home = _Home(0, self._new_runner(decoder))
                self._homes[slot] = home
            return home.runner
        tier = 0
        while length > self._capacity_of(tier):
            tier += 1
        # After an interrupted move, the stand-in may still hold a static cache's only row.
        has_lost_row = self._is_static and slot.row < 0 and home is not None and not home.runner.cache.is_idle()
        if home is not None and tier <= home.tier and not has_lost_row:
            return home.runner
        runner = self._idle_runner(decoder, tier) if self._is_static else self._runner_of_tier(decoder, tier)
        new_home = _Home(tier, runner)
        self._move(slot, home, new_home)
        return new_home.runner

    def release(self, slot: Slot, conditioning: Conditioning, prefix_keys: PrefixKeys | None) -> None:
        if self.device.pages_are_lazy:
            runner = self.place(slot, conditioning)
        else:
            runner = self._homes[slot].runner if slot in self._homes else self.main_runner
        runner.release(slot, prefix_keys)
        self._homes.pop(slot, None)

    def _move(self, slot: Slot, old: _Home | None, new: _Home) -> None:
        """The row is first copied for a stand-in, so that the slot stays valid if memory runs out."""
        stand_in = Slot()
        snapshots = slot.snapshots
        if old is not None and slot.row >= 0:
            new.runner.cache.fill(stand_in, old.runner.cache, slot, slot.cached)
            old.runner.release(slot, None)
        self._homes[slot] = new
        if stand_in.cached:
            slot.snapshots = snapshots
            new.runner.cache.adopt(slot, stand_in.row, stand_in.cached)

    def _capacity_of(self, tier: int) -> int:
        growth: int = (2 if self._is_static else 4) ** tier
        return FIRST_TIER * growth

    def _idle_runner(self, decoder: Decoder, tier: int) -> Runner:
        runners = self._static_runners.setdefault((decoder, tier), [])
        taken = {home.runner for home in self._homes.values()}
        for runner in runners:
            if runner not in taken and runner.cache.is_idle():
                runner.cache.clear()
                return runner
        runners.append(self._new_runner(decoder, self._capacity_of(tier)))
        return runners[-1]

    def _runner_of_tier(self, decoder: Decoder, tier: int) -> Runner:
        if (decoder, tier) not in self._tiers:
            self._tiers[decoder, tier] = self._new_runner(decoder)
        return self._tiers[decoder, tier]

    def _new_cache(self, decoder: Decoder, fixed_capacity: int) -> Cache:
        """Its buffers get the types that the graph declares."""
        manifest = decoder.manifest
        dtypes = [decoder.stage.inputs[name].dtype for name, _ in cache_tensors(decoder)]
        heads = manifest.kv_heads * len(manifest.names.cache) // len(dtypes)  # in each buffer
        has_waiting_requests = functools.partial(_any_has_members, self.queues)
        return Cache(
            self.device, dtypes, heads, manifest.head_dim, manifest.context_length, has_waiting_requests, fixed_capacity
        )

    def _new_runner(self, decoder: Decoder, fixed_capacity: int = 0) -> Runner:
        """A new kind of cache or of graph is chosen here."""
        capture = self._capture if decoder is self._decoder else None
        bindings = CacheBindings(decoder, self.device, self._new_cache(decoder, fixed_capacity), capture)
        if self._route in (Route.ALTERNATING, Route.COPYING):
            return AlternatingRunner(decoder, self.device, bindings)
        if self._is_static:
            return StaticRunner(decoder, self.device, bindings)
        if PLACES in decoder.stage.inputs:
            return PackedRunner(decoder, self.device, bindings)
        return PaddedRunner(decoder, self.device, bindings)


def _any_has_members(queues: Iterable[Sized]) -> bool:
    return any(len(queue) for queue in queues)
