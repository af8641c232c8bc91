"""genloop timed through `stream`, for the comparisons with peers that offer only a `generate`."""

import itertools
import statistics
import time
from typing import Any

import genloop
from genloop.bench.backend import GenloopBackend
from genloop.model import parts_of


class StreamingBackend(GenloopBackend):
    def __init__(self, source: str, **options: Any) -> None:
        """A second question about a picture is meant to reuse the first's cache. `answer` first empties that."""
        super().__init__(source, prefix_reuse="auto", **options)

    def generated_step(self, tokens: list[int], count: int) -> float:
        """The median seconds of a step of `stream`, after the first."""
        _, step = _stream(self.model.sequence(tokens), count)
        return step

    def answer(self, image: str, question: str, count: int) -> tuple[float, float]:
        """Seconds from a picture's file to the first token, and for each step after it."""
        self.sequence.close()
        parts = parts_of(self.model)
        parts.context.trim()
        parts.vision.forget_images()
        return self.answer_again(image, question, count)

    def answer_again(self, image: str, question: str, count: int) -> tuple[float, float]:
        """The same, with all that earlier questions have left."""
        started = time.perf_counter()
        sequence = self.model.sequence(self.model.prepare(question, images=[image]))
        first_token_at, step = _stream(sequence, count)
        self.sequence = sequence  # kept open, so that the next question can reuse the picture's cache
        return first_token_at - started, step


def _stream(sequence: genloop.Sequence, count: int) -> tuple[float, float]:
    """The clock's reading at the first token, and the median seconds from one token to the next."""
    times = [time.perf_counter() for _ in sequence.stream(max_tokens=count, min_tokens=count)]
    return times[0], statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
