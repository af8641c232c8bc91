"""A model that walks audio frames, by CTC or with a transducer. It has no sequences."""

import functools
from collections.abc import Iterable

from genloop import arguments
from genloop.core.self_check import checked_stage
from genloop.decoding.options import Options
from genloop.errors import InputError, ModelError
from genloop.loading.layouts.frames import FrameManifest
from genloop.loading.session import Settings
from genloop.loading.stages import open_stage
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.runtime.library import choose_library
from genloop.sampling.sampler import Chooser, Processor, checked_processors, greedy
from genloop.speech.audio import RATE, Audio, AudioSource
from genloop.speech.choosing import processed
from genloop.speech.parakeet.chunks import runs
from genloop.speech.parakeet.encoding import Encoder, probe
from genloop.speech.parakeet.loops import Loop
from genloop.speech.parakeet.pieces import Pieces
from genloop.speech.parakeet.segments import segments
from genloop.speech.parakeet.walks import Heard
from genloop.speech.transcript import OnProgress, SkippedSpans, Transcript, checked_progress


class Recognizer:
    """What the public `Model` holds for such a model, in place of `ModelParts`. Threads may share it."""

    def __init__(self, manifest: Manifest, device: Device, settings: Settings) -> None:
        assert isinstance(manifest, FrameManifest)
        self.manifest = manifest
        open_on = functools.partial(open_stage, "encoder", manifest, settings=settings)
        self._encoder = Encoder(manifest, checked_stage(open_on, device, functools.partial(probe, manifest)))
        self.pieces = Pieces(manifest.pieces, self._encoder.settings.blank)
        # Each step waits for the one before, and is too small to be worth a trip to a GPU.
        steps = {role: open_stage(role, manifest, Device(), settings) for role in manifest.stages if role != "encoder"}
        self.stages = {"encoder": self._encoder.stage, **steps}
        is_native = any(stage.is_native for stage in self.stages.values())
        if settings.kernels == "native" and not is_native:
            raise ModelError(f"The native kernels cover no operator in {manifest.folder}. Use kernels='stock'.")
        self.library = choose_library(settings.kernels) if is_native else None
        self.loop = Loop(manifest, self._encoder, steps, self.pieces)

    @arguments.explains_options
    def transcribe(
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
        heard = Heard(processed(chain, sampler or greedy) if chain else sampler)
        walk, frame_seconds, done = self.loop.start(heard), self._encoder.settings.frame_samples / RATE, 0.0
        skipped = SkippedSpans()
        with Audio(audio, sample_rate) as stream:
            for first, frames in runs(stream, self._encoder, chunk, self.loop.scout, skipped):
                walk.walk(first, frames)
                done = max(done, min((first + len(frames)) * frame_seconds, stream.seconds))
                report(done, stream.seconds)
            report(stream.seconds, stream.seconds)
        found = tuple(segments(heard, self.pieces, frame_seconds, stream.seconds))
        return Transcript(self.pieces.decode(heard.tokens), found, None, stream.seconds, skipped=skipped.spans)
