"""The state of conv and recurrent layers. Unlike keys and values, it cannot be cut back to an earlier position.

A slot therefore keeps snapshots of it, and a rewind replays from the last snapshot before its target. A pass writes
buffers that never change afterwards, so a snapshot costs no copy, and forks share it.

Snapshots at multiples of a spacing stay for as long as their tokens do, which bounds a replay. A few recent ones lie
between those, so that a short rewind has a short replay.
"""

import math
from collections.abc import Iterable

import numpy as np

from genloop.errors import ModelError
from genloop.kv.cache import Slot
from genloop.manifest import Pairs
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage, TensorSpec

RECENT_SNAPSHOTS = 8
_MIN_SPACING = 256  # a whole pass, so that a prompt takes no more passes for its snapshots
_BYTES_PER_TOKEN = 128 << 10  # the most that the spaced snapshots take: about a small transformer's keys and values


class RecurrentState:
    """Binds a graph's state tensors. `pairs` names each one's input and output."""

    def __init__(self, stage: Stage, pairs: Pairs, memory: Device) -> None:
        self._pairs = pairs
        self._memory = memory
        specs = [stage.inputs[past] for past, _ in pairs]
        self._initial = [memory.upload(np.zeros(_shape(spec), spec.dtype)) for spec in specs]
        self.snapshot_bytes = _bytes_of(self._initial)
        self._spacing = snapshot_spacing(self.snapshot_bytes)

    def attach(self, binding: Binding, slot: Slot) -> list[Buffer]:
        """Binds the state after `slot.cached` tokens, and returns the buffers that the pass will fill."""
        before = slot.snapshots[slot.cached] if slot.cached else self._initial
        after = [self._memory.empty(buffer.shape, buffer.dtype) for buffer in before]
        for (past, present), old, new in zip(self._pairs, before, after, strict=True):
            binding.attach_input(past, old)
            binding.attach_output(present, new)
        return after

    def add_snapshot(self, slot: Slot, length: int, state: list[Buffer]) -> None:
        snapshots = {**slot.snapshots, length: state}
        while sum(at % self._spacing != 0 for at in snapshots) > RECENT_SNAPSHOTS:
            del snapshots[self._least_useful([0, *sorted(snapshots)], length)]
        slot.snapshots = snapshots

    def _least_useful(self, lengths: list[int], newest: int) -> int:
        """The recent snapshot whose removal leaves the smallest gap for its distance from the end.

        They thus thin out toward the beginning, and a replay is about as long as its rewind.
        """
        relative_gaps = {}
        for before, length, after in zip(lengths, lengths[1:], lengths[2:], strict=False):
            if length != newest and length % self._spacing:
                relative_gaps[length] = (after - before) / (lengths[-1] - length)
        return min(relative_gaps, key=relative_gaps.__getitem__)


def snapshot_spacing(size: int) -> int:
    """How many tokens lie between two lasting snapshots of that size. A pass must end at each multiple of this."""
    return _MIN_SPACING * max(math.ceil(size / (_MIN_SPACING * _BYTES_PER_TOKEN)), 1)


def most_snapshot_bytes(size: int, length: int) -> int:
    """What a sequence of that length holds at most, in snapshots of that size."""
    return size * (length // snapshot_spacing(size) + RECENT_SNAPSHOTS)


def rewind_to_snapshot(slot: Slot) -> None:
    """Lowers `cached` to the last position that has a snapshot."""
    if slot.cached not in slot.snapshots:
        slot.cached = max((length for length in slot.snapshots if length <= slot.cached), default=0)


def share_snapshots(slot: Slot, source: Slot, length: int) -> None:
    """Gives the slot the snapshots that `source` has of the first `length` tokens, if they go further than its own."""
    shared = {at: state for at, state in source.snapshots.items() if at <= length}
    if max(shared, default=0) > max(slot.snapshots, default=0):
        slot.snapshots = shared


def held_snapshot_bytes(slots: Iterable[Slot]) -> int:
    """A snapshot that several share counts once."""
    states = {id(state): state for slot in slots for state in slot.snapshots.values()}
    return sum(map(_bytes_of, states.values()))


def _bytes_of(state: list[Buffer]) -> int:
    return sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in state)


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    """For a batch of one."""
    sizes = tuple(axis for axis in spec.shape[1:] if isinstance(axis, int))
    if len(sizes) != len(spec.shape) - 1:
        raise ModelError(f"The decoder's state {spec.name!r} is {spec}. Export it with fixed sizes after the batch.")
    return (1, *sizes)
