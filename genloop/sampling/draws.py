"""A sampler's random numbers. A step that fails gives back those that it drew, so that the next one draws the same."""

import random
import threading

# Without a seed, the system's generator: forked processes would all inherit the same state of any other.
_SYSTEM = random.SystemRandom()


class Draws:
    """One stream of numbers from 0 to 1."""

    def __init__(self, seed: int | str | None) -> None:
        self._seed = seed
        self._random = None if seed is None else random.Random(seed)
        self._count = 0

    def next(self) -> float:
        if self._random is None:
            return _SYSTEM.random()
        if current_step.journal is not None:
            current_step.journal.setdefault(self, self._count)
        self._count += 1
        return self._random.random()

    def rewind(self, count: int) -> None:
        """Goes back to where `count` numbers had been drawn."""
        generator = random.Random(self._seed)
        for _ in range(count):
            generator.random()
        self._random = generator
        self._count = count


Journal = dict[Draws, int]  # each stream that a step drew from, with its count before the step


class _CurrentStep(threading.local):
    """By thread, so that it also reaches a `Sampler` that is called from within the user's own function."""

    journal: Journal | None = None


current_step = _CurrentStep()
