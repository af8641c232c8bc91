"""Audio of any length, a window at a time.

A window ends at a pause, so that no word lies across a border. Where the model leaves its last segment unfinished, the
next window starts with that segment.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from genloop import arguments
from genloop.decoding.results import Generation
from genloop.errors import InputError
from genloop.sampling.sampler import Processor
from genloop.speech.audio import RATE, Audio, AudioSource, Samples
from genloop.speech.loudness import is_silent, leading_silence, quietest
from genloop.speech.transcript import OnProgress, Segment, Transcript, checked_progress
from genloop.speech.whisper.attempts import GENERATE_OPTIONS, Attempts, SpeechModel
from genloop.speech.whisper.listener import Listener
from genloop.speech.whisper.rules import TICK_SECONDS
from genloop.speech.whisper.vocabulary import TASKS

_OPTIONS = ("sample_rate", "language", "task", "timestamps", "prompt", "condition", "beams", "processors", "fallback")
_TICK = round(TICK_SECONDS * RATE)
_LATEST_START = RATE  # the model cannot say that a window's speech starts later, so longer silence is skipped
_LEAD_IN = RATE // 5
_LEAST = RATE // 2  # by which a window moves on, and that is worth another window at the end


def transcribe(
    model: SpeechModel,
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
    arguments.refuse_unknown(options, (*_OPTIONS, "seed", "progress", *GENERATE_OPTIONS))
    attempts, report = Attempts(beams, processors, fallback, seed, options), checked_progress(progress)
    listener = Listener(model, attempts, language, arguments.choice("task", task, TASKS), prompt)
    size, start, segments, parsed = listener.window.samples, 0, list[Segment](), None
    with Audio(audio, sample_rate) as stream:
        timed = timestamps or len(stream.read(0, size + 1)) > size
        if timed and options.get("constraint") is not None:
            raise InputError(
                f"A constraint does not go with timestamps, or with more than {size / RATE:g} seconds of audio, "
                "which needs them. Cut the audio, or leave one out."
            )
        while len(samples := stream.read(start, size + 1)):
            report(start / RATE, stream.seconds)
            if (silence := leading_silence(samples)) == len(samples) or (timed and silence > _LATEST_START):
                start += silence if silence == len(samples) else silence - _LEAD_IN
                continue
            if len(samples) > size:
                samples = samples[: size - size // 8 + quietest(samples[size - size // 8 : size])]
            result = listener.hear(samples, timed=timed)
            kept, used = _finished(result, samples, listener.vocabulary.first_time) if result else (0, len(samples))
            if result:
                segments += _segments(result, kept, listener, start, used)
                parsed = result.parsed
                if result.finish_reason == "stop":
                    segments = _stopped(segments, attempts.stop)
                    break
                if condition:
                    listener.remember(tuple(each for each in result.tokens[:kept] if each != listener.vocabulary.end))
            start += used
        report(stream.seconds, stream.seconds)
    text = "".join(segment.text for segment in segments).strip()
    trimmed = tuple(dataclasses.replace(each, text=each.text.strip()) for each in segments if each.text.strip())
    return Transcript(text, trimmed, listener.language, stream.seconds, parsed)


def _finished(result: Generation, samples: Samples, zero: int) -> tuple[int, int]:
    """How many of a window's tokens are final, and how many of its samples they account for."""
    tokens = result.tokens[: -1 if result.finish_reason == "eos" else None]
    ends = [index for index in range(1, len(tokens)) if tokens[index] >= zero > tokens[index - 1]]
    is_whole = result.finish_reason == "eos" and ends[-1:] == [len(tokens) - 1]
    if ends and tokens[0] >= zero and not is_whole and result.finish_reason != "stop":
        used = max((tokens[ends[-1]] - zero) * _TICK, _LEAST)
        if used < len(samples) - _LEAST and not is_silent(samples[used:]):
            return ends[-1] + 1, used
    return len(result.tokens), len(samples)


def _segments(result: Generation, kept: int, listener: Listener, start: int, used: int) -> list[Segment]:
    """With their text's outer spaces, which tell how to join them."""
    vocabulary, segments, begin, words = listener.vocabulary, [], 0, list[tuple[int, float]]()
    for token, score in [
        *zip(result.tokens[:kept], result.logprobs, strict=False),
        (vocabulary.first_time + used, 0.0),
    ]:
        if token < vocabulary.end:
            words.append((token, score))
        elif token >= vocabulary.first_time:
            time = max(min((token - vocabulary.first_time) * _TICK, used), begin)
            if words:
                tokens, logprobs = zip(*words, strict=True)
                times = (round((start + each) / RATE, 3) for each in (begin, time))
                segments.append(Segment(next(times), next(times), listener.text(tokens), tokens, logprobs))
            begin, words = time, []
    return segments


def _stopped(segments: list[Segment], stops: tuple[str, ...]) -> list[Segment]:
    """Without the stop string that ended the last one."""
    if not segments:
        return segments
    text = segments[-1].text
    cut = min((text.rindex(stop) for stop in stops if stop in text), default=None)
    return [*segments[:-1], dataclasses.replace(segments[-1], text=text[:cut])]
