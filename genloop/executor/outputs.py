"""Extra outputs that are wanted for a run of positions, and that passes fill in."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.runtime.device import Device


@dataclass(frozen=True, eq=False)
class Outputs:
    names: tuple[str, ...]  # as `DecoderIO.checked_outputs` and `DecoderIO.layer_output` give them
    positions: range
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)  # by name: [positions, ...], on the host
    whole: range | None = None  # in a part, the positions that `arrays` has rows for

    def between(self, start: int, end: int) -> "Outputs | None":
        """The part at these positions, if there is any. It fills the same arrays."""
        positions = range(max(start, self.positions.start), min(end, self.positions.stop))
        return dataclasses.replace(self, positions=positions, whole=self.whole or self.positions) if positions else None

    def fill(self, name: str, rows: NDArray[Any]) -> None:
        """`rows` is [positions, ...]."""
        whole = self.whole or self.positions
        if name not in self.arrays:
            is_narrow = rows.dtype.name in ("float16", "bfloat16")
            dtype = np.dtype(np.float32) if is_narrow else rows.dtype
            self.arrays[name] = Device().host_array((len(whole), *rows.shape[1:]), dtype)
        array = self.arrays[name]
        if rows.shape[1:] != array.shape[1:]:
            raise InputError(
                f"The output {name!r} is {list(array.shape[1:])} at one token and {list(rows.shape[1:])} at another, "
                "so it has no rows to stack. Read it at each token, without last=."
            )
        first = self.positions.start - whole.start
        array[first : first + len(rows)] = rows
