"""The decode loop, as an iterator."""

import time
from typing import Self

from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, compute


class Stream:
    """Yields a `Step` for each token. The sequence always ends with the last token that was yielded."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        run = self._run
        if run.finished or self._closed:
            raise StopIteration
        run.require_unchanged()
        started = time.perf_counter()
        try:
            if not run.has_logits:
                run.plan()
                compute([run])
            step = run.advance()
        except StopIteration as error:  # from a user's callback: it must not pass for the end of the stream
            raise RuntimeError("A sampler or drafter raised StopIteration.") from error
        run.spent(time.perf_counter() - started)
        return step

    def close(self) -> None:
        """Ends the stream early, as a generator's `close` does."""
        self._closed = True

    @property
    def result(self) -> Generation | None:
        """The whole generation, or None until the last step has been yielded."""
        return self._run.result

    def finish(self) -> Generation:
        """Runs to the end."""
        self._closed = False
        for _ in self:
            pass
        assert self.result is not None
        return self.result
