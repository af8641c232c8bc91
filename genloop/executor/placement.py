"""Which cache each sequence is in.

On the CPU one cache serves all, since pages that are never written are free. On a GPU a row costs its whole capacity,
so sequences are kept in tiers by length. Without views, each has a cache of its own. An adapted decoder has its own.
"""

import enum
import itertools
import weakref
from collections.abc import Sized

from genloop.executor.alternating import AlternatingFeed
from genloop.executor.capture import CapturePolicy
from genloop.executor.packed import PackedFeed
from genloop.executor.padded import PaddedFeed
from genloop.executor.runner import Feed
from genloop.kv.cache import Slot
from genloop.loading.decoder import Decoder
from genloop.manifest import PLACES
from genloop.runtime.device import Device
from genloop.runtime.stage import Binding

FIRST_TIER = 1024  # tokens; each further tier holds four times as many


class Route(enum.Enum):
    """How the cache meets the graph."""

    CAPTURED = "graph capture"
    SHARED = "a shared cache"
    ALTERNATING = "two alternating buffers"
    COPYING = "a cache that is copied at each pass"  # the same, on the host


class Placement:
    def __init__(self, decoder: Decoder, route: Route) -> None:
        self._decoder, self._route = decoder, route
        self.device = Device() if route is Route.COPYING else decoder.stage.device  # of the cache and the logits
        self._policy = CapturePolicy[Binding](decoder.stage.release_graph) if route is Route.CAPTURED else None
        self.queues: weakref.WeakSet[Sized] = weakref.WeakSet()  # while one has members, idle caches keep their memory
        self.first = self._new_feed(decoder)
        self._tiers = {(decoder, 0): self.first}
        self._homes: weakref.WeakKeyDictionary[Slot, tuple[int, Feed]] = weakref.WeakKeyDictionary()

    @property
    def feeds(self) -> set[Feed]:
        return {*self._tiers.values(), *(feed for _, feed in self._homes.values())}

    def feed_of(self, slot: Slot, length: int = 0) -> Feed:
        """Where the slot is, after moving it to a tier that suits `length` tokens."""
        decoder = slot.given.adapter.decoder if slot.given.adapter else self._decoder
        if self.device.pages_are_lazy:
            return self._tier(decoder, 0)
        held, current = self._homes.get(slot, (-1, None))
        if not self.device.has_views:
            return current or self._homes.setdefault(slot, (0, self._new_feed(decoder)))[1]
        tier = next(tier for tier in itertools.count() if length <= FIRST_TIER << 2 * tier)
        if current and tier <= held:
            return current
        feed, stand_in, snapshots = self._tier(decoder, tier), Slot(), slot.snapshots
        if current and slot.row >= 0:
            feed.cache.fill(stand_in, current.cache, slot, slot.cached)
            current.release(slot, None)
        self._homes[slot] = tier, feed
        if stand_in.cached:
            slot.snapshots = snapshots
            feed.cache.adopt(slot, stand_in.row, stand_in.cached)
        return feed

    def release(self, slot: Slot, label: object) -> None:
        _, feed = self._homes.get(slot, (0, None))
        (feed or (self.feed_of(slot) if self.device.pages_are_lazy else self.first)).release(slot, label)
        self._homes.pop(slot, None)

    def _tier(self, decoder: Decoder, tier: int) -> Feed:
        return self._tiers.get((decoder, tier)) or self._tiers.setdefault((decoder, tier), self._new_feed(decoder))

    def _new_feed(self, decoder: Decoder) -> Feed:
        in_place = PackedFeed if PLACES in decoder.stage.inputs else PaddedFeed
        kind = AlternatingFeed if self._route in (Route.ALTERNATING, Route.COPYING) else in_place
        feed, queues = kind(decoder, self.device, self._policy if decoder is self._decoder else None), self.queues
        feed.cache.is_awaited = lambda: any(map(len, queues))
        return feed
