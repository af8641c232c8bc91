"""`Stream`: drives one run step by step, and lets its reader rewind or cancel it."""

import threading
import time
from typing import NoReturn, Self

from genloop import arguments
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, compute
from genloop.errors import InputError


class Stream:
    """Yields a `Step` for each token. The sequence always ends with the last token that was yielded and not rewound.

    One thread reads a stream, and any may cancel it. So does the end of a `with` block.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._closed = False
        self._is_cancelled = False
        self._is_stepping = False
        self._lock = threading.RLock()  # held for a step, so that `cancel` can wait for its end

    def __repr__(self) -> str:
        output = self._run.output
        status = output.finish_reason or ("closed" if self._closed else "open")
        return f"<Stream of {len(output.steps)} tokens, {status}: {arguments.abridged(output.text)}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("A stream cannot be pickled or copied. Use seq.save, or start another on seq.fork().")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        run = self._run
        with self._lock:
            if self._is_stepping:
                raise _in_a_step("advance", "To look ahead, generate on seq.fork().")
            if self._is_cancelled:
                run.output.cancel()  # the thread that asked for it may still be waiting for the lock
            if run.output.finish_reason or self._closed:
                raise StopIteration
            run.require_unchanged()
            started = time.perf_counter()
            try:
                self._is_stepping = True
                if not run.has_logits:
                    if not run.stats.passes:
                        run.reuse_prefix()
                    run.plan()
                    compute(run.context, [run])
                step = run.advance(started)
                self._is_stepping = False
            except BaseException as error:  # an interrupt could skip a `finally`
                self._is_stepping = False
                if isinstance(error, StopIteration):  # from a user's callback: it must not pass for the stream's end
                    raise RuntimeError("A sampler, drafter or stop raised StopIteration.") from error
                raise
        return step

    @property
    def text(self) -> str:
        """The text so far, after any rewinds. What may still become a character or a stop string is not in it yet."""
        return self._run.output.text

    @property
    def result(self) -> Generation | None:
        """The whole generation, or None until the last step has been yielded."""
        return self._run.result

    @arguments.explains_options
    def rewind(self, n: int) -> None:
        """Drops this generation's last `n` tokens. It then goes on from there, even if it had finished.

        The text, the stops, the constraint and a sampler's states follow. Random numbers do not, so a retry differs.
        """
        steps = arguments.integer("n", n)
        with self._lock:
            if self._is_stepping:
                raise _in_a_step("rewind", "Rewind in the loop that reads the stream.")
            if self._closed or self._is_cancelled:
                raise InputError("This stream was closed or cancelled. Rewind the sequence, and start a new one.")
            self._run.rewind(steps)

    def cancel(self) -> Generation:
        """Ends it for good, with what it has. From another thread, it first waits for a step that is under way."""
        self._cancel()
        result = self.result
        assert result is not None
        return result

    def _cancel(self) -> None:
        was_cancelled = self._is_cancelled
        self._is_cancelled = True  # before the lock, which a busy reader could take again and again
        with self._lock:
            if self._is_stepping:
                self._is_cancelled = was_cancelled
                raise _in_a_step("cancel", "To end it from within, pass a callable as stop=.")
            self._run.output.cancel()

    def close(self) -> None:
        """Ends the stream early and without a result, as a generator's `close` does."""
        self._closed = True

    def finish(self) -> Generation:
        """Runs to the end."""
        for _ in self:
            pass
        if self.result is None:
            raise InputError("This stream was closed before its end. Start a new one to generate more.")
        return self.result


def _in_a_step(action: str, remedy: str) -> InputError:
    return InputError(
        f"This stream is in the middle of a step, so its own sampler, drafter or stop cannot {action} it. {remedy}"
    )
