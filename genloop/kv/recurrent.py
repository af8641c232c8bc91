"""The state of conv and recurrent layers. Unlike keys and values, it cannot be cut back to an earlier position.

A slot therefore keeps a few snapshots of it, and a rewind replays from the last snapshot before its target. Each pass
writes new buffers that never change afterwards, so a snapshot costs no copy, and forks share it.
"""

import numpy as np

from genloop.errors import ModelError
from genloop.kv.cache import Slot
from genloop.manifest import Pairs
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage, TensorSpec

MAX_SNAPSHOTS = 8


class RecurrentState:
    """Binds a graph's state tensors. `pairs` names each one's input and output."""

    def __init__(self, stage: Stage, pairs: Pairs, memory: Device) -> None:
        self._pairs = pairs
        self._memory = memory
        specs = [stage.inputs[past] for past, _ in pairs]
        self._initial = [memory.upload(np.zeros(_shape(spec), spec.dtype)) for spec in specs]

    def attach(self, binding: Binding, slot: Slot) -> list[Buffer]:
        """Binds the state after `slot.cached` tokens, and returns the buffers that the pass will fill."""
        before = slot.snapshots[slot.cached] if slot.cached else self._initial
        after = [self._memory.empty(buffer.shape, buffer.dtype) for buffer in before]
        for (past, present), old, new in zip(self._pairs, before, after, strict=True):
            binding.attach_input(past, old)
            binding.attach_output(present, new)
        return after


def rewind_to_snapshot(slot: Slot) -> None:
    """Lowers `cached` to the last position that has a snapshot."""
    slot.cached = max((length for length in slot.snapshots if length <= slot.cached), default=0)


def add_snapshot(slot: Slot, length: int, state: list[Buffer]) -> None:
    snapshots = {**slot.snapshots, length: state}
    if len(snapshots) > MAX_SNAPSHOTS:
        del snapshots[_least_useful([0, *sorted(snapshots)], length)]
    slot.snapshots = snapshots


def _least_useful(lengths: list[int], newest: int) -> int:
    """The snapshot whose removal leaves the smallest gap for its distance from the end.

    Snapshots thus thin out toward the beginning, and a replay is about as long as its rewind.
    """
    relative_gaps = {}
    for before, length, after in zip(lengths, lengths[1:], lengths[2:], strict=False):
        if length != newest:
            relative_gaps[length] = (after - before) / (lengths[-1] - length)
    return min(relative_gaps, key=relative_gaps.__getitem__)


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    """For a batch of one."""
    sizes = tuple(axis for axis in spec.shape[1:] if isinstance(axis, int))
    if len(sizes) != len(spec.shape) - 1:
        raise ModelError(f"The decoder's state {spec.name!r} is {spec}. Export it with fixed sizes after the batch.")
    return (1, *sizes)
