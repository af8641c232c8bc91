"""What is measured, on any runtime. Peers run this in environments of their own, so it needs only NumPy."""

import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray


class Runner(Protocol):
    """One sequence on some runtime. Logits come back to Python at every step."""

    def start(self, tokens: list[int]) -> NDArray[Any]:
        """Replaces the sequence by a new one."""

    def extend(self, tokens: list[int]) -> NDArray[Any]: ...

    def rewind(self, length: int) -> None: ...


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def first_token(runner: Runner, tokens: list[int]) -> float:
    """Seconds from a prompt to its first token. The sequence stays, for `steps`."""
    return timed(lambda: runner.start(tokens).argmax())


def steps(runner: Runner, length: int, tokens: list[int], width: int = 1) -> float:
    """The median seconds of a step of `width` tokens, on a sequence that is rewound to `length` afterwards."""
    pieces = [tokens[start : start + width] for start in range(0, len(tokens), width)]
    seconds = [timed(lambda piece: runner.extend(piece).argmax(), piece) for piece in pieces]
    runner.rewind(length)
    return statistics.median(seconds)


def rewind_and_append(runner: Runner, length: int, tokens: list[int]) -> float:
    """Seconds to drop these tokens from the end, add one other, and read the logits."""
    runner.extend(tokens)

    def replace() -> None:
        runner.rewind(length)
        runner.extend(tokens[-1:]).argmax()

    seconds = timed(replace)
    runner.rewind(length)
    return seconds


def greedy(runner: Runner, tokens: list[int], count: int) -> list[int]:
    chosen = [int(runner.start(tokens).argmax())]
    while len(chosen) < count:
        chosen.append(int(runner.extend(chosen[-1:]).argmax()))
    return chosen


def ready(runner: Runner) -> None:
    """Answers once the model is loaded."""
