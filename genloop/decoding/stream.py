"""The decode loop, as an iterator."""

import time
from typing import Self

from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, compute
from genloop.errors import InputError


class Stream:
    """Yields a `Step` for each token. The sequence always ends with the last token that was yielded."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._closed = False
        self._is_stepping = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        run = self._run
        if run.finished or self._closed:
            raise StopIteration
        if self._is_stepping:
            raise InputError(
                "This stream is in the middle of a step, so its own sampler, drafter or stop cannot advance it. "
                "To look ahead, generate on seq.fork()."
            )
        run.require_unchanged()
        started = time.perf_counter()
        try:
            self._is_stepping = True
            if not run.has_logits:
                run.plan()
                compute([run])
            step = run.advance(started)
            self._is_stepping = False
            return step
        except BaseException as error:  # an interrupt could skip a `finally`
            self._is_stepping = False
            if isinstance(error, StopIteration):  # from a user's callback: it must not pass for the end of the stream
                raise RuntimeError("A sampler, drafter or stop raised StopIteration.") from error
            raise

    def close(self) -> None:
        """Ends the stream early, as a generator's `close` does."""
        self._closed = True

    @property
    def result(self) -> Generation | None:
        """The whole generation, or None until the last step has been yielded."""
        return self._run.result

    def finish(self) -> Generation:
        """Runs to the end."""
        for _ in self:
            pass
        if self.result is None:
            raise InputError("This stream was closed before its end. Start a new one to generate more.")
        return self.result
