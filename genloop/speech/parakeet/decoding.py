"""The greedy loops from encoder frames to tokens: CTC, and the transducer's (RNNT, or TDT if it has durations)."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from genloop.arrays import Logits
from genloop.errors import ModelError, NumericsError
from genloop.loading.layouts.frames import FrameManifest
from genloop.runtime.stage import Stage
from genloop.sampling.sampler import Chooser, checked_token, logprob
from genloop.speech.parakeet.encoder import FrameEncoder, Frames
from genloop.speech.parakeet.pieces import Pieces
from genloop.speech.parakeet.transducer import Transducer

_MAX_DURATIONS = 16


class Hypothesis:
    """The tokens emitted so far, without blanks. Token i covers the frames from `starts[i]` up to `ends[i]`."""

    def __init__(self, sampler: Chooser | None) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.logprobs: list[float] = []
        self._ids = np.empty(64, np.int64)  # grows by doubling, so that a sampler's history is a view
        self._sampler = sampler

    @property
    def tokens(self) -> list[int]:
        tokens: list[int] = self._ids[: len(self.starts)].tolist()
        return tokens

    def choose(self, logits: Logits, frame: int) -> int:
        """The sampler's choice, or without one the likeliest token. It may be the blank."""
        best = _checked_argmax(logits, frame)
        if self._sampler is None:
            return best
        history = self._ids[: len(self.starts)]
        history.flags.writeable = False
        return checked_token(self._sampler(history, logits.copy()), len(logits))

    def add(self, token: int, logits: Logits, start: int, end: int) -> None:
        count = len(self.starts)
        if count == len(self._ids):
            self._ids = np.resize(self._ids, 2 * count)
        self._ids[count] = token
        if self.starts:  # a new chunk may begin a few frames before the last token of the one before
            start = max(start, self.starts[-1])
        self.starts.append(start)
        self.ends.append(max(end, start + 1))
        self.logprobs.append(logprob(logits, token))


class CtcLoop:
    """Chooses once for each frame. Equal choices at neighbouring frames are one token."""

    def __init__(self, hypothesis: Hypothesis, blank: int) -> None:
        self._hypothesis = hypothesis
        self._blank = blank
        self._previous = blank

    def decode(self, first_frame: int, frames: Frames) -> None:
        for frame, logits in enumerate(frames, first_frame):
            token = self._hypothesis.choose(logits, frame)
            if token != self._blank and token == self._previous:
                self._hypothesis.ends[-1] += 1
            elif token != self._blank:
                self._hypothesis.add(token, logits, frame, frame + 1)
            self._previous = token


class TransducerLoop:
    """Stays at a frame until a blank, a duration or `max_symbols` moves it on. Its state lasts between calls."""

    def __init__(
        self, hypothesis: Hypothesis, blank: int, transducer: Transducer, durations: Sequence[int], max_symbols: int
    ) -> None:
        self._hypothesis = hypothesis
        self._blank = blank
        self._transducer = transducer
        self._durations = durations
        self._max_symbols = max_symbols
        self._overshoot = 0  # by how many frames the last duration reached past the frames of its call

    def decode(self, first_frame: int, frames: Frames) -> None:
        hypothesis = self._hypothesis
        transducer = self._transducer
        durations = self._durations
        # These are views of the buffer that `transducer.score` fills.
        logits, duration_logits = np.split(transducer.scores, [len(transducer.scores) - len(durations)])
        end_frame = first_frame + len(frames)
        frame = first_frame + self._overshoot
        symbols = 0  # emitted at this frame
        while frame < end_frame:
            transducer.score(frames[frame - first_frame])
            token = hypothesis.choose(logits, frame)
            duration = durations[_checked_argmax(duration_logits, frame)] if durations else 0
            if token != self._blank:
                hypothesis.add(token, logits, frame, frame + duration)
                transducer.accept(token)
                symbols += 1
            if duration or token == self._blank or symbols == self._max_symbols:
                frame += max(duration, 1)
                symbols = 0
        self._overshoot = frame - end_frame


class FrameDecoder:
    """Tells from a model's stages which loop it needs, and starts one for each recording.

    `step_stages` are a transducer's "joint" and perhaps its "decoder". CTC has none.
    """

    def __init__(
        self, manifest: FrameManifest, encoder: FrameEncoder, step_stages: Mapping[str, Stage], pieces: Pieces
    ) -> None:
        self._manifest = manifest
        self._step_stages = step_stages
        self._blank = pieces.blank
        self._width = encoder.find_width()
        self._max_symbols = encoder.settings.max_symbols

        score_count = len(self._new_transducer().scores) if step_stages else self._width
        token_count = len(pieces.spellings)
        duration_count = score_count - token_count
        allowed_count = _MAX_DURATIONS if step_stages else 0
        stated = encoder.settings.durations
        if not 0 <= duration_count <= allowed_count or len(stated) not in (0, duration_count):
            and_durations = f" and {len(stated)} durations" if stated else ""
            raise ModelError(
                f"The model gives {score_count} scores, which does not fit the {token_count} tokens of "
                f"{manifest.pieces}{and_durations}. Use the files of one export."
            )
        self._durations = stated or tuple(range(duration_count))

    @property
    def name(self) -> str:
        """The public `Model.loop`."""
        if not self._step_stages:
            return "ctc"
        return "tdt" if self._durations else "rnnt"

    def start(self, hypothesis: Hypothesis) -> CtcLoop | TransducerLoop:
        """A loop that adds its tokens to `hypothesis`."""
        if not self._step_stages:
            return CtcLoop(hypothesis, self._blank)
        return TransducerLoop(hypothesis, self._blank, self._new_transducer(), self._durations, self._max_symbols)

    def decode_alone(self, frames: Frames) -> Hypothesis:
        """Decodes these frames greedily, as if they were a whole recording."""
        hypothesis = Hypothesis(None)
        self.start(hypothesis).decode(0, frames)
        return hypothesis

    def _new_transducer(self) -> Transducer:
        stages = self._step_stages
        return Transducer(self._manifest, stages["joint"], stages.get("decoder"), self._width, self._blank)


def _checked_argmax(logits: Logits, frame: int) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise NumericsError(f"A logit is {logits[best]} at frame {frame}. If the model is 16-bit, use a wider one.")
    return best
