"""Whisper's `transcribe`: moves a window along audio of any length, and collects the segments."""

import dataclasses
import inspect
import math
from collections.abc import Iterable
from typing import Any

from genloop import arguments
from genloop.core.conditioning_builder import ConditioningBuilder
from genloop.decoding.results import Generation
from genloop.errors import InputError
from genloop.sampling.sampler import Processor
from genloop.speech.audio import RATE, Audio, AudioSource
from genloop.speech.transcript import OnProgress, Segment, SkippedSpans, Transcript, checked_progress
from genloop.speech.whisper.decoding import GENERATE_OPTIONS, DecodingStrategy, WindowDecoder, is_unsure
from genloop.speech.whisper.seeking import TIMESTAMP_SAMPLES, Accepted, accepted_part, samples_to_skip, up_to_pause
from genloop.speech.whisper.tokens import TASKS


def transcribe(
    conditioning_builder: ConditioningBuilder,
    audio: AudioSource,
    sample_rate: float | None = None,
    language: str | None = None,
    task: str = "transcribe",
    timestamps: bool = False,
    *,
    prompt: str | None = None,
    condition: bool = True,
    beams: int | None = None,
    processors: Iterable[Processor] = (),
    fallback: Iterable[float] | None = None,
    seed: int = 0,
    progress: OnProgress | None = None,
    **options: Any,
) -> Transcript:
    """docs/speech.md describes the options."""
    arguments.refuse_unknown(options, (*_NAMED_OPTIONS, *GENERATE_OPTIONS))
    strategy = DecodingStrategy(beams, processors, fallback, seed, options)
    report = checked_progress(progress)
    decoder = WindowDecoder(conditioning_builder, strategy, language, arguments.choice("task", task, TASKS), prompt)
    stop_finder = strategy.stops.finder({})
    is_constrained = options.get("constraint") is not None  # then there is one window, since its result is one value

    full_size = decoder.window.samples
    size = full_size  # of the next window. It is halved, up to twice, while nothing of a result is accepted
    start = 0  # the next window's first sample
    segments: list[Segment] = []
    skipped = SkippedSpans()
    parsed = None
    with Audio(audio, sample_rate) as stream:
        timed = timestamps or len(stream.read(0, full_size + 1)) > full_size
        if timed and is_constrained:
            raise InputError(
                f"A constraint does not go with timestamps, or with more than {full_size / RATE:g} seconds of audio, "
                "which needs them. Cut the audio, or leave one out."
            )
        while True:
            samples = stream.read(start, full_size + 1)  # one more sample tells whether the audio goes on
            if not len(samples):
                break
            report(start / RATE, stream.seconds)
            if silence := samples_to_skip(samples, timed=timed):
                skipped.add(start / RATE, (start + silence) / RATE)
                start += silence
                continue

            samples = up_to_pause(samples, size)
            result = decoder.decode(samples, timed=timed)
            if result is None:
                skipped.add(start / RATE, (start + len(samples)) / RATE)
                start += len(samples)
                size = full_size
                continue

            may_retry = len(samples) > full_size // 3 and not is_unsure(result) and not is_constrained
            accepted = accepted_part(result, samples, decoder.special.timestamp_begin, may_retry=may_retry)
            if accepted.missed_speech and accepted.samples and decoder.has_earlier_text:
                # The model leaves out what the earlier text already says, and dates the next sentence back over it.
                decoder.clear_earlier_text()
                continue

            new_segments = _segments(result, accepted, decoder, start)
            if not any(segment.text.strip() for segment in new_segments):
                skipped.add(start / RATE, (start + accepted.samples) / RATE)
            segments += new_segments
            parsed = result.parsed
            start += accepted.samples
            size = full_size if accepted.samples else len(samples) // 2

            stop_finder.push("".join(segment.text for segment in new_segments))
            if stop_finder.found:
                segments = _before_stop(segments, strategy.stops.strings, decoder)
                break
            if accepted.missed_speech:
                decoder.clear_earlier_text()
            elif condition:
                decoder.condition_on(result.tokens[: accepted.tokens])
        report(stream.seconds, stream.seconds)
    text = "".join(segment.text for segment in segments).strip()
    trimmed = tuple(dataclasses.replace(each, text=each.text.strip()) for each in segments if each.text.strip())
    return Transcript(text, trimmed, decoder.language, stream.seconds, parsed, skipped.spans)


_NAMED_OPTIONS = [
    name
    for name in inspect.signature(transcribe).parameters
    if name not in ("conditioning_builder", "audio", "options")
]


def _segments(result: Generation, accepted: Accepted, decoder: WindowDecoder, window_start: int) -> list[Segment]:
    """Cuts the accepted tokens at their timestamps. The texts keep their outer spaces, which tell how to join them."""
    special = decoder.special
    scored_tokens = list(zip(result.tokens[: accepted.tokens], result.logprobs, strict=False))
    closing_timestamp = special.timestamp_begin + math.ceil(accepted.samples / TIMESTAMP_SAMPLES)
    scored_tokens.append((closing_timestamp, 0.0))  # ends a segment that the model left open

    segments = []
    begin = 0  # of the open segment, in samples from the window's start
    open_tokens: list[tuple[int, float]] = []
    for token, logprob in scored_tokens:
        if token < special.end:
            open_tokens.append((token, logprob))
        elif token >= special.timestamp_begin:
            stated_end = (token - special.timestamp_begin) * TIMESTAMP_SAMPLES
            end = max(min(stated_end, accepted.samples), begin)
            if open_tokens:
                tokens, logprobs = zip(*open_tokens, strict=True)
                start_seconds = round((window_start + begin) / RATE, 3)
                end_seconds = round((window_start + end) / RATE, 3)
                segments.append(Segment(start_seconds, end_seconds, decoder.text(tokens), tokens, logprobs))
            begin = end
            open_tokens = []
    return segments


def _before_stop(segments: list[Segment], stops: tuple[str, ...], decoder: WindowDecoder) -> list[Segment]:
    """The segments up to the first stop string. The one in which that begins is cut."""
    text = "".join(segment.text for segment in segments)
    offset = min(text.index(stop) for stop in stops if stop in text)
    index = 0
    while offset >= len(segments[index].text):
        offset -= len(segments[index].text)
        index += 1
    last = segments[index]
    kept_text = last.text[:offset]
    # The fewest tokens that spell the kept text.
    count = next(n for n in range(len(last.tokens) + 1) if decoder.text(last.tokens[:n]).startswith(kept_text))
    cut = Segment(last.start, last.end, kept_text, last.tokens[:count], last.logprobs[:count])
    return [*segments[:index], cut]
