"""Where a window starts and ends, and how much of its result stands.

A window ends at a pause, so that no word lies across a border. The next one starts earlier than that if the model left
its last segment unfinished, or passed over speech, as it tends to when a phrase recurs.
"""

from dataclasses import dataclass

from genloop.decoding.results import Generation
from genloop.speech.audio import RATE, Samples
from genloop.speech.loudness import Voicing, is_silent, leading_background, leading_silence, quietest

TICK = RATE // 50  # between one timestamp and the next
_LATEST_START = RATE  # the model cannot say that a window's speech starts later
_LEAD_IN = RATE // 2
_LEAST = RATE // 2  # by which a window moves on, and that is worth another window at the end
_TOKEN_SECONDS = 0.28  # of voice that one token accounts for, in slow speech
_MISSED_SECONDS = 1.5


@dataclass(frozen=True)
class Settled:
    """How many of a window's tokens are final, and how many of its samples they account for."""

    tokens: int
    samples: int
    missed_speech: bool = False


def to_skip(samples: Samples, *, timed: bool) -> int:
    """How many samples need not be heard. Whether a wholly steady window is only noise is left to the model."""
    quiet = leading_silence(samples)
    if quiet == len(samples):
        return quiet
    if timed and (steady := leading_background(samples)) < len(samples):
        quiet = max(quiet, steady)
    return quiet - _LEAD_IN if timed and quiet > _LATEST_START else 0


def up_to_pause(samples: Samples, size: int) -> Samples:
    """All of them if they fit, and otherwise up to the best pause in the last quarter of what fits."""
    least = size - size // 4
    return samples if len(samples) <= size else samples[: least + quietest(samples[least:size])]


def settled(result: Generation, samples: Samples, zero: int, *, may_retry: bool) -> Settled:
    """`zero` is the first timestamp's id. With `may_retry`, the answer can be that nothing stands."""
    tokens = result.tokens[:-1] if result.finish_reason == "eos" else result.tokens
    whole, nothing = Settled(len(result.tokens), len(samples)), Settled(0, 0, missed_speech=True)
    if may_retry and result.finish_reason == "context" and max(tokens[1:], default=0) < zero:
        return nothing  # some scripts take more tokens than the context holds
    if not tokens or tokens[0] < zero:
        return whole
    voicing = Voicing(samples)
    done = Settled(0, 0)
    trusted = done  # up to the last segment whose words account for all its voice. A later end may lie past lost words
    for index in range(1, len(tokens)):
        if tokens[index] >= zero > tokens[index - 1]:
            end = min(max((tokens[index] - zero) * TICK, _LEAST), len(samples))
            missed = voicing.seconds(done.samples, end) - _TOKEN_SECONDS * (index - done.tokens)
            if missed > _MISSED_SECONDS and (done.samples or may_retry):
                return _resumed(done, trusted, missed_speech=True)
            done = Settled(index + 1, end)
            if missed <= 0:
                trusted = done
    if not done.samples and may_retry and result.finish_reason == "eos":  # it gave up inside its first segment
        missed = voicing.seconds(0, len(samples)) - _TOKEN_SECONDS * len(tokens)
        return nothing if missed > _MISSED_SECONDS else whole
    if not done.samples or done.samples >= len(samples) - _LEAST or is_silent(samples[done.samples :]):
        return whole
    if done.tokens < len(tokens) or result.finish_reason != "eos":
        return _resumed(done, trusted, missed_speech=False)
    missed = voicing.seconds(done.samples, len(samples))
    return _resumed(done, trusted, missed_speech=True) if missed > _MISSED_SECONDS else whole


def _resumed(done: Settled, trusted: Settled, *, missed_speech: bool) -> Settled:
    """For a window that the next one takes up in the middle."""
    part = trusted if trusted.samples else done
    return Settled(part.tokens, part.samples, missed_speech)
