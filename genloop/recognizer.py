"""A model that walks audio frames, by CTC or with a transducer. It has no sequences."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from genloop import arguments
from genloop.core.content import token_ids
from genloop.decoding.options import Options
from genloop.errors import InputError, ModelError
from genloop.loading.layouts.frames import FrameManifest
from genloop.loading.manifest import Manifest
from genloop.loading.native.library import choose_library
from genloop.loading.session import Settings
from genloop.loading.stages import open_stage
from genloop.model import Model
from genloop.runtime.device import Device
from genloop.sampling.sampler import Chooser, Processor, checked_processors, greedy
from genloop.speech.audio import RATE, Audio, AudioSource
from genloop.speech.choosing import processed
from genloop.speech.parakeet.chunks import runs
from genloop.speech.parakeet.encoding import Encoder, Frames
from genloop.speech.parakeet.pieces import Pieces
from genloop.speech.parakeet.segments import segments
from genloop.speech.parakeet.settings import read_settings
from genloop.speech.parakeet.transducer import Transducer
from genloop.speech.parakeet.walks import CtcWalk, Heard, TransducerWalk
from genloop.speech.transcript import OnProgress, Transcript, checked_progress

_MOST_DURATIONS = 16
_DECODER_PARTS = ("_context", "_conditions", "_identity", "_template", "_tokenizer", "_vision")


class Recognizer(Model):
    """Made by `genloop.load`. Threads may share it."""

    def __init__(self, manifest: Manifest, device: Device, settings: Settings) -> None:
        assert isinstance(manifest, FrameManifest)
        encoder = open_stage("encoder", manifest, device, settings)
        self._manifest = self._frame_manifest = manifest
        self._settings = read_settings(manifest, encoder)
        self._pieces = Pieces(manifest.pieces, self._settings.blank)
        # Each step waits for the one before, and is too small to be worth a trip to a GPU.
        steps = {role: open_stage(role, manifest, Device(), settings) for role in manifest.stages if role != "encoder"}
        self.stages = {"encoder": encoder, **steps}
        self.pieces, self.blank_id, self.vocab_size = (
            self._pieces.spellings,
            self._pieces.blank,
            len(self._pieces.spellings),
        )
        self.context_length, self.eos_ids, self.device, self.precision = 0, (), device.name, encoder.precision
        is_native = any(stage.is_native for stage in self.stages.values())
        if settings.kernels == "native" and not is_native:
            raise ModelError(f"The native kernels cover no operator in {manifest.folder}. Use kernels='stock'.")
        library = choose_library(settings.kernels) if is_native else None
        self.kernels, self.instruction_set = ("native", library.instruction_set) if library else ("stock", None)
        self._encoder = Encoder(encoder, self._settings, gives_logits=not steps)
        self._width = self._encoder.encode(np.zeros(4 * self._settings.frame_samples, np.float32)).shape[1]
        self._durations = self._checked_durations(len(self._transducer().scores) if steps else self._width)
        self.loop = "tdt" if self._durations else "rnnt" if steps else "ctc"

    def _transducer(self) -> Transducer:
        joint, decoder = self.stages["joint"], self.stages.get("decoder")
        return Transducer(self._frame_manifest, joint, decoder, self._width, self.blank_id)

    def _walk(self, heard: Heard) -> CtcWalk | TransducerWalk:
        if self.loop == "ctc":
            return CtcWalk(heard, self.blank_id)
        return TransducerWalk(heard, self.blank_id, self._transducer(), self._durations, self._settings.max_symbols)

    def _scout(self, frames: Frames) -> Heard:
        """What greedy decoding makes of these frames alone."""
        self._walk(heard := Heard(None)).walk(0, frames)
        return heard

    def _checked_durations(self, scores: int) -> tuple[int, ...]:
        """Any scores beyond the vocabulary's are those of durations."""
        extra, stated = scores - self.vocab_size, self._settings.durations
        if not 0 <= extra <= (_MOST_DURATIONS if "joint" in self.stages else 0) or len(stated) not in (0, extra):
            raise ModelError(
                f"The model gives {scores} scores, which does not fit the {self.vocab_size} tokens of "
                f"{self._frame_manifest.pieces}{f' and {len(stated)} durations' if stated else ''}. "
                "Use the files of one export."
            )
        return stated or tuple(range(extra))

    @arguments.explains_options
    def transcribe(  # type: ignore[override]
        self,
        audio: AudioSource,
        sample_rate: int | None = None,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        *,
        sampler: Chooser | None = None,
        processors: Iterable[Processor] = (),
        chunk_seconds: float = 40,
        progress: OnProgress | None = None,
    ) -> Transcript:
        """Speech of any length as text, always with times. `sampler` and `processors` see every step, blanks too."""
        if language is not None or task != "transcribe":
            raise InputError("This model writes down what it hears, and takes no language or task. Leave them out.")
        chunk = arguments.number("chunk_seconds", chunk_seconds, "from 5 to 400", lambda value: 5 <= value <= 400)
        report, sampler = checked_progress(progress), Options(sampler=sampler).sampler
        chain = checked_processors(processors)
        heard, frame_seconds = (
            Heard(processed(chain, sampler or greedy) if chain else sampler),
            self._settings.frame_samples / RATE,
        )
        walk, done = self._walk(heard), 0.0
        with Audio(audio, sample_rate) as stream:
            for first, frames in runs(stream, self._encoder, chunk, self._scout):
                walk.walk(first, frames)
                done = max(done, min((first + len(frames)) * frame_seconds, stream.seconds))
                report(done, stream.seconds)
            report(stream.seconds, stream.seconds)
        found = tuple(segments(heard, self._pieces, frame_seconds, stream.seconds))
        return Transcript(self._pieces.decode(heard.tokens), found, None, stream.seconds)

    @arguments.explains_options
    def decode(self, tokens: Iterable[int] | int, special: bool = False) -> str:
        """With `special=True`, blanks and control tokens are shown."""
        return self._pieces.decode(token_ids(tokens, self.vocab_size).tolist(), special)

    @property
    def has_chat_template(self) -> bool:
        return False

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ModelError(
            f"{self._manifest.folder.name} is a speech recognizer, which has no sequences of tokens. "
            "Use model.transcribe, or `genloop transcribe`."
        )

    encode = prepare = sequence = generate = restore = logits = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name in _DECODER_PARTS:  # as Chat, Engine and DraftModel ask for
            self._refuse()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
