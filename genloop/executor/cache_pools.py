"""The ways in which one decoder's sequences are spread over caches."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, cast

from genloop.executor.runner import Runner
from genloop.kv.cache import Cache, Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.kv.rows import RowCache

FIRST_TIER = 1024  # tokens

NewRunner = Callable[[int], Runner]  # with a new cache, of that fixed capacity or, for 0, one that grows


class _Home(NamedTuple):
    tier: int
    runner: Runner


class Pool(ABC):
    def __init__(self, new_runner: NewRunner) -> None:
        self._new_runner = new_runner
        self._homes: weakref.WeakKeyDictionary[Slot, _Home] = weakref.WeakKeyDictionary()
        self.first_runner = new_runner(0)

    @property
    def runners(self) -> set[Runner]:
        return {self.first_runner, *(home.runner for home in self._homes.values())}

    def peers(self, cache: Cache) -> list[Cache]:
        """That cache, and the others from which it can take what closed sequences have left."""
        return [cache]

    def place(self, slot: Slot, length: int) -> Runner:
        home = self._homes.get(slot)
        tier = self._tier_for(length)
        if home is not None and self._may_stay(slot, home, tier):
            return home.runner
        new_home = _Home(tier, self._runner_for(tier))
        self._move(slot, home, new_home)
        return new_home.runner

    def release(self, slot: Slot, prefix_keys: PrefixKeys | None) -> None:
        """Does nothing if the slot is not in this pool."""
        if slot in self._homes:
            self._homes[slot].runner.release(slot, prefix_keys)
            del self._homes[slot]

    @abstractmethod
    def _runner_for(self, tier: int) -> Runner:
        """For a slot that enters that tier."""

    def _tier_for(self, length: int) -> int:
        return 0

    def _may_stay(self, slot: Slot, home: _Home, tier: int) -> bool:
        return tier <= home.tier

    def _move(self, slot: Slot, old: _Home | None, new: _Home) -> None:
        """The row is first copied for a stand-in, so that the slot stays valid if memory runs out."""
        stand_in = Slot()
        snapshots = slot.snapshots
        if old is not None and slot.row >= 0:
            new.runner.cache.fill(stand_in, slot, slot.cached)
            old.runner.release(slot, None)
        self._homes[slot] = new
        if stand_in.cached:
            slot.snapshots = snapshots
            _rows_of(new.runner).adopt(slot, stand_in.row, stand_in.cached)


class OneCache(Pool):
    """For a cache of blocks, in which a sequence takes only what it needs."""

    def _runner_for(self, tier: int) -> Runner:
        return self.first_runner


class PrivateCaches(Pool):
    """A cache for each sequence, on a device that cannot bind part of a buffer."""

    def _runner_for(self, tier: int) -> Runner:
        return self._new_runner(0)


class TieredCaches(Pool):
    """A cache's rows are all of one size, so there is a cache for each tier of lengths, four times the one before."""

    def __init__(self, new_runner: NewRunner) -> None:
        super().__init__(new_runner)
        self._tiers = {0: self.first_runner}

    @property
    def runners(self) -> set[Runner]:
        return set(self._tiers.values())

    def peers(self, cache: Cache) -> list[Cache]:
        return [cache, *(runner.cache for runner in self._tiers.values() if runner.cache is not cache)]

    def _tier_for(self, length: int) -> int:
        return next(tier for tier in itertools.count() if length <= FIRST_TIER << 2 * tier)

    def _runner_for(self, tier: int) -> Runner:
        if tier not in self._tiers:
            self._tiers[tier] = self._new_runner(0)
        return self._tiers[tier]


class StaticCaches(Pool):
    """For a device that compiles each shape: a cache for each sequence, in tiers of fixed capacities that double.

    One that is idle serves the next sequence, along with its captured graphs.
    """

    def __init__(self, new_runner: NewRunner) -> None:
        super().__init__(new_runner)
        self._tiers: dict[int, list[Runner]] = {}  # idle or not

    @property
    def runners(self) -> set[Runner]:
        return {self.first_runner, *itertools.chain(*self._tiers.values())}

    def _tier_for(self, length: int) -> int:
        return next(tier for tier in itertools.count() if length <= FIRST_TIER << tier)

    def _may_stay(self, slot: Slot, home: _Home, tier: int) -> bool:
        # After an interrupted move, the stand-in may still hold the cache's only row.
        has_lost_row = slot.row < 0 and not _rows_of(home.runner).is_idle()
        return tier <= home.tier and not has_lost_row

    def _runner_for(self, tier: int) -> Runner:
        runners = self._tiers.setdefault(tier, [])
        taken = {home.runner for home in self._homes.values()}
        for runner in runners:
            if runner not in taken and _rows_of(runner).is_idle():
                _rows_of(runner).clear()
                return runner
        runners.append(self._new_runner(FIRST_TIER << tier))
        return runners[-1]


def _rows_of(runner: Runner) -> RowCache:
    return cast(RowCache, runner.cache)
