"""The state of conv and recurrent layers, which cannot be cut back. A rewind replays from an earlier snapshot.

Each pass writes new buffers and nothing changes them later, so a snapshot costs no copy, and forks share it.
"""

import numpy as np

from genloop.errors import ModelError
from genloop.kv.cache import Slot
from genloop.manifest import Pairs
from genloop.runtime.device import Buffer, Device
from genloop.runtime.stage import Binding, Stage, TensorSpec

MAX_SNAPSHOTS = 8


class States:
    def __init__(self, stage: Stage, pairs: Pairs, memory: Device) -> None:
        self._pairs, self._memory = pairs, memory
        specs = [stage.inputs[past] for past, _ in pairs]
        self._initial = [memory.upload(np.zeros(_shape(spec), spec.dtype)) for spec in specs]

    def attach(self, binding: Binding, slot: Slot) -> list[Buffer]:
        """Binds the state at `slot.cached`, and returns the buffers that the pass will fill."""
        before = slot.snapshots[slot.cached] if slot.cached else self._initial
        after = [self._memory.empty(buffer.shape, buffer.dtype) for buffer in before]
        for (past, present), old, new in zip(self._pairs, before, after, strict=True):
            binding.attach_input(past, old)
            binding.attach_output(present, new)
        return after


def fall_back(slot: Slot) -> None:
    """Lowers `cached` to where there is a state."""
    slot.cached = max((length for length in slot.snapshots if length <= slot.cached), default=0)


def remember(slot: Slot, length: int, state: list[Buffer]) -> None:
    """Snapshots thin out with their distance from the end, so a replay is about as long as its rewind."""
    snapshots = {**slot.snapshots, length: state}
    if len(snapshots) > MAX_SNAPSHOTS:
        at = [0, *sorted(snapshots)]
        gaps = {at[i]: (at[i + 1] - at[i - 1]) / (at[-1] - at[i]) for i in range(1, len(at) - 1) if at[i] != length}
        del snapshots[min(gaps, key=gaps.__getitem__)]
    slot.snapshots = snapshots


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    sizes = tuple(axis for axis in spec.shape[1:] if isinstance(axis, int))
    if len(sizes) != len(spec.shape) - 1:
        raise ModelError(f"The decoder's state {spec.name!r} is {spec}. Export it with fixed sizes after the batch.")
    return (1, *sizes)
