"""Where a window starts and ends, and how much of its result is accepted.

A window ends at a pause, so that no word lies across a border. The next one starts earlier than that if the model left
its last segment unfinished, or passed over speech, as it tends to when a phrase recurs.
"""

from dataclasses import dataclass

from genloop.decoding.results import Generation
from genloop.speech.audio import RATE, Samples
from genloop.speech.loudness import Voicing, is_silent, leading_background, leading_silence, quietest

TIMESTAMP_SAMPLES = RATE // 50  # between one timestamp and the next
_MAX_INITIAL_SAMPLES = RATE  # the first timestamp cannot be later, so longer leading silence has to be cut off
_LEAD_IN_SAMPLES = RATE // 2  # of that silence, which are kept
_MIN_ADVANCE_SAMPLES = RATE // 2  # a window moves on by at least this, and a shorter rest gets no window of its own
_SECONDS_PER_TOKEN = 0.28  # of voice that one token accounts for, in slow speech
_MAX_MISSED_SECONDS = 1.5  # of voice that no token accounts for. More means that the model passed over speech


@dataclass(frozen=True)
class Accepted:
    """How many of a window's tokens are final, and how many of its samples they account for."""

    tokens: int
    samples: int
    missed_speech: bool = False


def samples_to_skip(samples: Samples, *, timed: bool) -> int:
    """How much leading silence or steady noise to pass over. The model judges a window that is steady throughout."""
    quiet = leading_silence(samples)
    if quiet == len(samples):
        return quiet
    if not timed:
        return 0
    steady = leading_background(samples)
    if steady < len(samples):
        quiet = max(quiet, steady)
    return quiet - _LEAD_IN_SAMPLES if quiet > _MAX_INITIAL_SAMPLES else 0


def up_to_pause(samples: Samples, size: int) -> Samples:
    """All the samples if they fit in `size`, and otherwise those up to the best pause in its last quarter."""
    if len(samples) <= size:
        return samples
    last_quarter = size - size // 4
    return samples[: last_quarter + quietest(samples[last_quarter:size])]


def accepted_part(result: Generation, samples: Samples, timestamp_begin: int, *, may_retry: bool) -> Accepted:
    """With `may_retry`, the answer can be that nothing is accepted. The caller then tries a shorter window."""
    has_ended = result.finish_reason == "eos"
    tokens = result.tokens[:-1] if has_ended else result.tokens
    whole = Accepted(len(result.tokens), len(samples))
    nothing = Accepted(0, 0, missed_speech=True)
    if may_retry and result.finish_reason == "context" and max(tokens[1:], default=0) < timestamp_begin:
        return nothing  # the context was full before a segment ended, as happens in scripts that take many tokens
    if not tokens or tokens[0] < timestamp_begin:  # decoded without timestamps
        return whole

    voicing = Voicing(samples)
    finished = Accepted(0, 0)  # up to the end of the last finished segment
    # Up to the last segment whose words account for all its voice. A later one's end may lie past words that were lost.
    trusted = finished
    for index in range(1, len(tokens)):
        ends_segment = tokens[index] >= timestamp_begin > tokens[index - 1]
        if not ends_segment:
            continue
        stated_end = (tokens[index] - timestamp_begin) * TIMESTAMP_SAMPLES
        end = min(max(stated_end, _MIN_ADVANCE_SAMPLES), len(samples))
        missed = voicing.seconds(finished.samples, end) - _SECONDS_PER_TOKEN * (index - finished.tokens)
        if missed > _MAX_MISSED_SECONDS and (finished.samples or may_retry):
            return _resume_after(finished, trusted, missed_speech=True)
        finished = Accepted(index + 1, end)
        if missed <= 0:
            trusted = finished

    if not finished.samples:
        if may_retry and has_ended:  # the model gave up inside its first segment
            missed = voicing.seconds(0, len(samples)) - _SECONDS_PER_TOKEN * len(tokens)
            return nothing if missed > _MAX_MISSED_SECONDS else whole
        return whole
    if finished.samples >= len(samples) - _MIN_ADVANCE_SAMPLES or is_silent(samples[finished.samples :]):
        return whole
    if finished.tokens < len(tokens) or not has_ended:  # the last segment is unfinished
        return _resume_after(finished, trusted, missed_speech=False)
    missed = voicing.seconds(finished.samples, len(samples))
    return _resume_after(finished, trusted, missed_speech=True) if missed > _MAX_MISSED_SECONDS else whole


def _resume_after(finished: Accepted, trusted: Accepted, *, missed_speech: bool) -> Accepted:
    """What is accepted of a window if the next one starts inside it."""
    part = trusted if trusted.samples else finished
    return Accepted(part.tokens, part.samples, missed_speech)
