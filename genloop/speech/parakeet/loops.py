"""Tells from a model's stages which of the loops it needs, and sets that up for each recording."""

from collections.abc import Mapping

from genloop.errors import ModelError
from genloop.loading.layouts.frames import FrameManifest
from genloop.runtime.stage import Stage
from genloop.speech.parakeet.encoding import Encoder, Frames
from genloop.speech.parakeet.pieces import Pieces
from genloop.speech.parakeet.transducer import Transducer
from genloop.speech.parakeet.walks import CtcWalk, Heard, TransducerWalk

_MOST_DURATIONS = 16


class Loop:
    """`steps` are a transducer's stages. CTC has none."""

    def __init__(self, manifest: FrameManifest, encoder: Encoder, steps: Mapping[str, Stage], pieces: Pieces) -> None:
        self._manifest, self._steps, self._blank = manifest, steps, pieces.blank
        self._width, self._max_symbols = encoder.find_width(), encoder.settings.max_symbols
        scores, tokens = len(self._transducer().scores) if steps else self._width, len(pieces.spellings)
        extra, stated = scores - tokens, encoder.settings.durations  # scores beyond the tokens' are the durations'
        if not 0 <= extra <= (_MOST_DURATIONS if steps else 0) or len(stated) not in (0, extra):
            raise ModelError(
                f"The model gives {scores} scores, which does not fit the {tokens} tokens of {manifest.pieces}"
                f"{f' and {len(stated)} durations' if stated else ''}. Use the files of one export."
            )
        self._durations = stated or tuple(range(extra))
        self.name = "tdt" if self._durations else "rnnt" if steps else "ctc"

    def start(self, heard: Heard) -> CtcWalk | TransducerWalk:
        if not self._steps:
            return CtcWalk(heard, self._blank)
        return TransducerWalk(heard, self._blank, self._transducer(), self._durations, self._max_symbols)

    def scout(self, frames: Frames) -> Heard:
        """What greedy decoding makes of these frames alone."""
        self.start(heard := Heard(None)).walk(0, frames)
        return heard

    def _transducer(self) -> Transducer:
        return Transducer(self._manifest, self._steps["joint"], self._steps.get("decoder"), self._width, self._blank)
