"""Decides which cache each sequence is in, and makes a runner for each cache.

Each decoder has a pool of caches, of the kind that suits its attention and its device. A graph with LoRA inputs is
another decoder.
"""

import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Sized

from genloop.errors import DeviceError
from genloop.executor.alternating import AlternatingRunner
from genloop.executor.bindings import CacheBindings
from genloop.executor.cache_pools import OneCache, Pool, PrivateCaches, StaticCaches, TieredCaches
from genloop.executor.cache_tensors import cache_tensors
from genloop.executor.capture import CapturePolicy
from genloop.executor.conditioning import Conditioning
from genloop.executor.packed import PackedRunner
from genloop.executor.padded import PaddedRunner
from genloop.executor.runner import Runner
from genloop.executor.static import StaticRunner
from genloop.kv.blocks import BlockCache
from genloop.kv.cache import Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.kv.rows import RowCache
from genloop.loading.decoder import Decoder
from genloop.runtime.device import Device
from genloop.runtime.stage import Binding


class Route(enum.Enum):
    """How the cache reaches the graph. The self-check picks one when the model is loaded."""

    CAPTURED = "graph capture"  # as SHARED, and decode steps replay a captured graph
    SHARED = "a shared cache"  # past and present are one buffer on the device
    ALTERNATING = "two alternating buffers"  # for a graph that concatenates
    COPYING = "a cache that is copied at each pass"  # as ALTERNATING, with the buffers on the host


class CachePlacement:
    def __init__(self, decoder: Decoder, route: Route) -> None:
        self._decoder = decoder
        self.device = Device() if route is Route.COPYING else decoder.stage.device  # of the caches and the logits
        self._route = route
        self._capture = None
        if route is Route.CAPTURED:
            self._capture = CapturePolicy[Binding](decoder.stage.release_graph, permanent=self.device.has_static_shapes)
        self.queues: weakref.WeakSet[Sized] = weakref.WeakSet()  # while one has members, idle caches keep their memory
        self._pools = {decoder: self._new_pool(decoder)}
        self.main_runner = self._pools[decoder].first_runner

    @property
    def runners(self) -> set[Runner]:
        return {runner for pool in self._pools.values() for runner in pool.runners}

    def pool_for(self, conditioning: Conditioning) -> Pool:
        decoder = conditioning.adapter.decoder if conditioning.adapter else self._decoder
        if decoder not in self._pools:
            self._pools[decoder] = self._new_pool(decoder)
        return self._pools[decoder]

    def place(self, slot: Slot, conditioning: Conditioning, length: int = 0) -> Runner:
        """Moves the slot, if need be, to a cache with room for `length` tokens. Returns that cache's runner."""
        return self.pool_for(conditioning).place(slot, length)

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None) -> None:
        for pool in self._pools.values():
            pool.release(slot, prefix_keys)
        slot.forget_all()

    def _new_pool(self, decoder: Decoder) -> Pool:
        capture = self._capture if decoder is self._decoder else None
        has_waiting_requests = functools.partial(_any_has_members, self.queues)
        new_runner = functools.partial(_new_runner, decoder, self._route, self.device, capture, has_waiting_requests)
        if decoder.has_blocks:
            return OneCache(new_runner)
        if decoder.kv_cache == "int8":
            raise DeviceError(
                "kv_cache='int8' needs the native attention, which does not cover all of this model on this "
                "processor. Leave out kv_cache."
            )
        if self.device.has_static_shapes:
            return StaticCaches(new_runner)
        return TieredCaches(new_runner) if self.device.has_views else PrivateCaches(new_runner)


def _new_runner(
    decoder: Decoder,
    route: Route,
    device: Device,
    capture: CapturePolicy[Binding] | None,
    has_waiting_requests: Callable[[], bool],
    fixed_capacity: int,
) -> Runner:
    """A new kind of cache or of graph is chosen here."""
    formats = [tensor.format for tensor in cache_tensors(decoder)]
    if decoder.has_blocks:
        blocks = BlockCache(formats, has_waiting_requests)
        return PackedRunner(decoder, device, CacheBindings(decoder, device, blocks, None))
    longest = decoder.manifest.context_length
    if decoder.prepared.native_caches:  # the native layers take a row for one block, whose size is a power of two
        longest = 1 << (longest - 1).bit_length()
    rows = RowCache(device, formats, longest, has_waiting_requests, fixed_capacity)
    bindings = CacheBindings(decoder, device, rows, capture)
    if route in (Route.ALTERNATING, Route.COPYING):
        return AlternatingRunner(decoder, device, bindings)
    return (StaticRunner if device.has_static_shapes else PaddedRunner)(decoder, device, bindings)


def _any_has_members(queues: Iterable[Sized]) -> bool:
    return any(len(queue) for queue in queues)
