"""A loaded CTC or transducer model: opens its stages, transcribes, and groups the timed tokens into segments."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from genloop import arguments
from genloop.core.self_check import checked_stage
from genloop.decoding.options import checked_sampler
from genloop.errors import InputError, ModelError
from genloop.loading.layouts.frames import FrameManifest
from genloop.loading.session import Settings
from genloop.loading.stages import open_stage
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.runtime.library import choose_library
from genloop.sampling.sampler import Processor, checked_processors, greedy
from genloop.sampling.stateful import AnySampler
from genloop.speech.audio import RATE, Audio, AudioSource
from genloop.speech.choosing import carrying_state, with_processors
from genloop.speech.parakeet.chunks import encode_in_chunks
from genloop.speech.parakeet.decoding import FrameDecoder, Hypothesis
from genloop.speech.parakeet.encoder import FrameEncoder, probe
from genloop.speech.parakeet.pieces import Pieces
from genloop.speech.transcript import OnProgress, Segment, SkippedSpans, Transcript, checked_progress

_PAUSE_SECONDS = 0.8  # a pause of this length ends a segment
_LONGEST_SEGMENT_SECONDS = 8.0
_SENTENCE_ENDS = (".", "?", "!", "\u3002", "\uff1f", "\uff01")


class Recognizer:
    """What the public `Model` holds for such a model, in place of `ModelParts`. Threads may share it."""

    def __init__(self, manifest: Manifest, device: Device, settings: Settings) -> None:
        assert isinstance(manifest, FrameManifest)
        self.manifest = manifest
        open_on = functools.partial(open_stage, "encoder", manifest, settings=settings)
        encoder_stage = checked_stage(open_on, device, functools.partial(probe, manifest))
        self._encoder = FrameEncoder(manifest, encoder_stage)
        self.pieces = Pieces(manifest.pieces, self._encoder.settings.blank)
        # A transducer's steps run on the CPU: each waits for the one before, and is too small to gain from a GPU.
        step_roles = [role for role in manifest.stages if role != "encoder"]
        step_stages = {role: open_stage(role, manifest, Device(), settings) for role in step_roles}
        self.stages = {"encoder": encoder_stage, **step_stages}
        is_native = any(stage.is_native for stage in self.stages.values())
        if settings.kernels == "native" and not is_native:
            raise ModelError(f"The native kernels cover no operator in {manifest.folder}. Use kernels='stock'.")
        self.library = choose_library(settings.kernels) if is_native else None
        self.loop = FrameDecoder(manifest, self._encoder, step_stages, self.pieces)

    @arguments.explains_options
    def transcribe(
        self,
        audio: AudioSource,
        sample_rate: int | None = None,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        *,
        sampler: AnySampler | None = None,
        processors: Iterable[Processor] = (),
        chunk_seconds: float = 40,
        progress: OnProgress | None = None,
    ) -> Transcript:
        """Speech of any length as text, always with times. `sampler` and `processors` see every step, blanks too."""
        if language is not None or task != "transcribe":
            raise InputError("This model writes down what it hears, and takes no language or task. Leave them out.")
        chunk = arguments.number("chunk_seconds", chunk_seconds, "from 5 to 400", lambda value: 5 <= value <= 400)
        report = checked_progress(progress)
        sampler = checked_sampler(sampler)
        processors = checked_processors(processors)
        if processors:
            sampler = with_processors(processors, sampler or greedy)

        hypothesis = Hypothesis(carrying_state(sampler))
        loop = self.loop.start(hypothesis)
        frame_seconds = self._encoder.settings.frame_samples / RATE
        skipped = SkippedSpans()
        seconds_done = 0.0
        with Audio(audio, sample_rate) as stream:
            for first_frame, frames in encode_in_chunks(stream, self._encoder, chunk, self.loop.decode_alone, skipped):
                loop.decode(first_frame, frames)
                reached = min((first_frame + len(frames)) * frame_seconds, stream.seconds)
                seconds_done = max(seconds_done, reached)
                report(seconds_done, stream.seconds)
            report(stream.seconds, stream.seconds)
        segments = tuple(_segments(hypothesis, self.pieces, frame_seconds, stream.seconds))
        return Transcript(self.pieces.decode(hypothesis.tokens), segments, None, stream.seconds, skipped=skipped.spans)


def _segments(hypothesis: Hypothesis, pieces: Pieces, frame_seconds: float, duration: float) -> Iterator[Segment]:
    """Segments that suit subtitles. One ends with a sentence, at a pause, or when it is long, but never in a word."""
    tokens = hypothesis.tokens
    if not tokens:
        return

    def seconds(frame: int) -> float:
        return min(round(frame * frame_seconds, 3), duration)

    starts = [seconds(frame) for frame in hypothesis.starts]
    ends = [seconds(frame) for frame in hypothesis.ends]
    firsts = [0]  # the index of each segment's first token
    for index in range(1, len(tokens)):
        if pieces.starts_word(tokens[index]) and (
            pieces.spellings[tokens[index - 1]].endswith(_SENTENCE_ENDS)
            or starts[index] - ends[index - 1] >= _PAUSE_SECONDS
            or starts[index] - starts[firsts[-1]] >= _LONGEST_SEGMENT_SECONDS
        ):
            firsts.append(index)
    for first, stop in itertools.pairwise([*firsts, len(tokens)]):
        end = ends[stop - 1]
        if stop < len(tokens):  # segments do not overlap
            end = min(end, starts[stop])
        yield Segment(
            start=starts[first],
            end=end,
            text=pieces.decode(tokens[first:stop]),
            tokens=tuple(tokens[first:stop]),
            logprobs=tuple(hypothesis.logprobs[first:stop]),
            token_times=tuple(starts[first:stop]),
        )
