"""Audio of any length, a window at a time."""

import dataclasses
import inspect
import math
from collections.abc import Iterable
from typing import Any

from genloop import arguments
from genloop.core.conditioner import Conditioner
from genloop.decoding.results import Generation
from genloop.errors import InputError
from genloop.sampling.sampler import Processor
from genloop.speech.audio import RATE, Audio, AudioSource
from genloop.speech.transcript import OnProgress, Segment, SkippedSpans, Transcript, checked_progress
from genloop.speech.whisper.attempts import GENERATE_OPTIONS, Attempts, is_unsure
from genloop.speech.whisper.listener import Listener
from genloop.speech.whisper.seeking import TICK, settled, to_skip, up_to_pause
from genloop.speech.whisper.vocabulary import TASKS


def transcribe(
    conditioner: Conditioner,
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
    arguments.refuse_unknown(options, (*_NAMED, *GENERATE_OPTIONS))
    attempts, report = Attempts(beams, processors, fallback, seed, options), checked_progress(progress)
    listener = Listener(conditioner, attempts, language, arguments.choice("task", task, TASKS), prompt)
    size, start, segments, parsed = listener.window.samples, 0, list[Segment](), None
    limit = size  # halved, up to twice, while the model passes over speech at once
    skipped = SkippedSpans()
    stop_finder = attempts.stops.finder({})
    is_constrained = options.get("constraint") is not None  # then there is one window, since its result is one value
    with Audio(audio, sample_rate) as stream:
        timed = timestamps or len(stream.read(0, size + 1)) > size
        if timed and is_constrained:
            raise InputError(
                f"A constraint does not go with timestamps, or with more than {size / RATE:g} seconds of audio, "
                "which needs them. Cut the audio, or leave one out."
            )
        while len(samples := stream.read(start, size + 1)):
            report(start / RATE, stream.seconds)
            if silence := to_skip(samples, timed=timed):
                skipped.add(start / RATE, (start + silence) / RATE)
                start += silence
                continue
            samples = up_to_pause(samples, limit)
            result = listener.hear(samples, timed=timed)
            if result is None:
                skipped.add(start / RATE, (start + len(samples)) / RATE)
                start, limit = start + len(samples), size
                continue
            may_retry = len(samples) > size // 3 and not is_unsure(result) and not is_constrained
            part = settled(result, samples, listener.vocabulary.first_time, may_retry=may_retry)
            if part.missed_speech and part.samples and listener.has_earlier_text:
                # The model leaves out what the earlier text already says, and dates the next sentence back over it.
                listener.forget()
                continue
            heard = _segments(result, part.tokens, listener, start, part.samples)
            if not any(segment.text.strip() for segment in heard):
                skipped.add(start / RATE, (start + part.samples) / RATE)
            segments += heard
            start, limit, parsed = start + part.samples, size if part.samples else len(samples) // 2, result.parsed
            stop_finder.push("".join(segment.text for segment in heard))
            if stop_finder.found:
                segments = _stopped(segments, attempts.stops.strings, listener)
                break
            if part.missed_speech:
                listener.forget()
            elif condition:
                listener.remember(result.tokens[: part.tokens])
        report(stream.seconds, stream.seconds)
    text = "".join(segment.text for segment in segments).strip()
    trimmed = tuple(dataclasses.replace(each, text=each.text.strip()) for each in segments if each.text.strip())
    return Transcript(text, trimmed, listener.language, stream.seconds, parsed, skipped.spans)


_NAMED = [name for name in inspect.signature(transcribe).parameters if name not in ("conditioner", "audio", "options")]


def _segments(result: Generation, kept: int, listener: Listener, start: int, used: int) -> list[Segment]:
    """With their text's outer spaces, which tell how to join them."""
    vocabulary, segments, begin, words = listener.vocabulary, [], 0, list[tuple[int, float]]()
    closing = vocabulary.first_time + math.ceil(used / TICK), 0.0  # a timestamp for the text that the model left open
    for token, score in [*zip(result.tokens[:kept], result.logprobs, strict=False), closing]:
        if token < vocabulary.end:
            words.append((token, score))
        elif token >= vocabulary.first_time:
            time = max(min((token - vocabulary.first_time) * TICK, used), begin)
            if words:
                tokens, logprobs = zip(*words, strict=True)
                first, last = (round((start + each) / RATE, 3) for each in (begin, time))
                segments.append(Segment(first, last, listener.text(tokens), tokens, logprobs))
            begin, words = time, []
    return segments


def _stopped(segments: list[Segment], stops: tuple[str, ...], listener: Listener) -> list[Segment]:
    """The part before the first stop string."""
    text = "".join(segment.text for segment in segments)
    left = min(text.index(stop) for stop in stops if stop in text)
    index = 0
    while left >= len(segments[index].text):
        left, index = left - len(segments[index].text), index + 1
    last = segments[index]
    count = next(n for n in range(len(last.tokens) + 1) if listener.text(last.tokens[:n]).startswith(last.text[:left]))
    cut = Segment(last.start, last.end, last.text[:left], last.tokens[:count], last.logprobs[:count])
    return [*segments[:index], cut]
