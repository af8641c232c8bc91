"""What is timed on every backend. It imports only NumPy, so that it also runs where onnxruntime is not installed."""

import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray


class Backend(Protocol):
    """One sequence on some runtime. `start` and `extend` return the last token's logits, `[vocab]`."""

    def start(self, tokens: list[int]) -> NDArray[Any]:
        """Replaces the sequence by a new one."""

    def extend(self, tokens: list[int]) -> NDArray[Any]: ...

    def rewind(self, length: int) -> None: ...


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def first_token(backend: Backend, tokens: list[int]) -> float:
    """Seconds from a prompt to its first token. The sequence stays, for `steps`."""
    return timed(lambda: backend.start(tokens).argmax())


def steps(backend: Backend, length: int, tokens: list[int], width: int = 1) -> float:
    """The median seconds of a step of `width` tokens, on a sequence that is rewound to `length` afterwards."""
    seconds = onward_steps(backend, tokens, width)
    backend.rewind(length)
    return seconds


def onward_steps(backend: Backend, tokens: list[int], width: int = 1) -> float:
    """Like `steps`, but the tokens stay, since some runtimes cannot rewind a hybrid."""
    pieces = [tokens[start : start + width] for start in range(0, len(tokens), width)]
    return statistics.median(timed(lambda piece: backend.extend(piece).argmax(), piece) for piece in pieces)


def rewind_and_append(backend: Backend, length: int, tokens: list[int]) -> float:
    """Seconds to drop these tokens from the end, add one other, and read the logits."""
    backend.extend(tokens)

    def replace() -> None:
        backend.rewind(length)
        backend.extend(tokens[-1:]).argmax()

    seconds = timed(replace)
    backend.rewind(length)
    return seconds


def greedy(backend: Backend, tokens: list[int], count: int) -> list[int]:
    chosen = [int(backend.start(tokens).argmax())]
    while len(chosen) < count:
        chosen.append(int(backend.extend(chosen[-1:]).argmax()))
    return chosen


def ready(backend: Backend) -> None:
    """Answers once the model is loaded."""
