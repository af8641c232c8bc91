"""The loops over frames: CTC, and the transducer's, which is RNNT without durations and TDT with them."""

import math
from collections.abc import Sequence

import numpy as np

from genloop.arrays import Logits
from genloop.errors import NumericsError
from genloop.sampling.sampler import Chooser, checked_token, logprob
from genloop.speech.parakeet.encoding import Frames
from genloop.speech.parakeet.transducer import Transducer


def _best(logits: Logits, frame: int) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise NumericsError(f"A logit is {logits[best]} at frame {frame}. If the model is 16-bit, use a wider one.")
    return best


class Heard:
    """The tokens so far, without blanks. Each has the frames from its start up to its end."""

    def __init__(self, sampler: Chooser | None) -> None:
        self.starts, self.ends, self.logprobs = list[int](), list[int](), list[float]()
        self._ids, self._sampler = np.empty(64, np.int64), sampler

    @property
    def tokens(self) -> list[int]:
        tokens: list[int] = self._ids[: len(self.starts)].tolist()
        return tokens

    def choose(self, logits: Logits, frame: int) -> int:
        best = _best(logits, frame)
        if self._sampler is None:
            return best
        history = self._ids[: len(self.starts)]
        history.flags.writeable = False
        return checked_token(self._sampler(history, logits.copy()), len(logits))

    def add(self, token: int, logits: Logits, start: int, end: int) -> None:
        if len(self.starts) == len(self._ids):
            self._ids = np.resize(self._ids, 2 * len(self._ids))
        self._ids[len(self.starts)] = token
        start = max([start, *self.starts[-1:]])  # a new chunk's clock may be a little behind
        self.starts.append(start)
        self.ends.append(max(end, start + 1))
        self.logprobs.append(logprob(logits, token))


class CtcWalk:
    """One choice for each frame. Equal neighbours are one token."""

    def __init__(self, heard: Heard, blank: int) -> None:
        self._heard, self._blank, self._last = heard, blank, blank

    def walk(self, first: int, frames: Frames) -> None:
        for frame, logits in enumerate(frames, first):
            token = self._heard.choose(logits, frame)
            if token != self._blank and token == self._last:
                self._heard.ends[-1] += 1
            elif token != self._blank:
                self._heard.add(token, logits, frame, frame + 1)
            self._last = token


class TransducerWalk:
    """Stays at a frame until a blank, a duration or `max_symbols` moves it on. Its state lasts from run to run."""

    def __init__(
        self, heard: Heard, blank: int, transducer: Transducer, durations: Sequence[int], max_symbols: int
    ) -> None:
        self._heard, self._blank, self._transducer = heard, blank, transducer
        self._durations, self._max_symbols, self._skipped = durations, max_symbols, 0

    def walk(self, first: int, frames: Frames) -> None:
        heard, transducer, durations = self._heard, self._transducer, self._durations
        logits, duration_logits = np.split(transducer.scores, [len(transducer.scores) - len(durations)])
        frame, symbols = first + self._skipped, 0
        while frame < first + len(frames):
            transducer.score(frames[frame - first])
            token = heard.choose(logits, frame)
            skip = durations[_best(duration_logits, frame)] if durations else 0
            if token != self._blank:
                heard.add(token, logits, frame, frame + skip)
                transducer.accept(token)
                symbols += 1
            if skip or token == self._blank or symbols == self._max_symbols:
                frame, symbols = frame + max(skip, 1), 0
        self._skipped = frame - first - len(frames)  # a duration may reach into the next run
