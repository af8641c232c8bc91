"""Audio of any length as runs of encoder frames, to be walked one after another.

Chunks overlap. A model hears a token some frames late near a chunk's start, and early near its end, so no one frame is
a safe place to change from one chunk to the next. The change is made just before a token that both chunks hear:

    chunk 1   ... take  away  your : f re ed om  to |
    chunk 2                  |   your : f re ed om  to  sh are ...
"""

import itertools
from collections.abc import Callable, Iterator

from genloop.speech.audio import RATE, Audio
from genloop.speech.loudness import is_silent
from genloop.speech.parakeet.encoding import Encoder, Frames
from genloop.speech.parakeet.walks import Heard
from genloop.speech.transcript import SkippedSpans

_LEAST_OVERLAP = 2.4  # seconds
_MOST_DRIFT = 0.8  # seconds, between the times that two chunks give one token
_NEIGHBOURS = 3  # on each side of a token, that are compared


def runs(
    audio: Audio, encoder: Encoder, chunk_seconds: float, scout: Callable[[Frames], Heard], skipped: SkippedSpans
) -> Iterator[tuple[int, Frames]]:
    """Each run with the index of its first frame. `scout` decodes some frames by themselves. Silence is not encoded."""
    step = encoder.settings.frame_samples
    length = max(round(chunk_seconds * RATE / step), 2)
    stride = length - min(max(length // 5, round(_LEAST_OVERLAP * RATE / step)), length // 2)
    held = None  # the last chunk's frames from `first` on
    for first in itertools.count(0, stride):
        samples = audio.read(first * step, length * step + 1)
        is_last, samples, resume = len(samples) <= length * step, samples[: length * step], 0
        is_heard = len(samples) >= 2 * encoder.settings.features.hop and not is_silent(samples)
        frames = encoder.encode(samples) if is_heard else None
        if frames is None:
            skipped.add(first * step / RATE, (first * step + len(samples)) / RATE)
        if held is not None:
            leave = len(held)
            if frames is not None:
                leave, resume = _seam(scout(held), scout(frames[:leave]), leave, _MOST_DRIFT * RATE / step)
            yield first, held[:leave]
        if frames is not None:
            yield first + resume, frames[resume : None if is_last else stride]
        if is_last:
            return
        held = None if frames is None else frames[stride:]


def _seam(earlier: Heard, later: Heard, count: int, drift: float) -> tuple[int, int]:
    """The frames, of the `count` in the overlap, at which to leave the earlier chunk and to take up the later one."""
    ours, theirs = earlier.tokens, later.tokens

    def merit(pair: tuple[int, int]) -> tuple[int, float]:
        a, b = pair
        around = range(-min(a, b, _NEIGHBOURS), min(len(ours) - a, len(theirs) - b, _NEIGHBOURS))
        agreement = sum(1 if ours[a + shift] == theirs[b + shift] else -1 for shift in around)
        return agreement, -abs(earlier.starts[a] - later.starts[b]) - abs(earlier.starts[a] - count / 2) / 8

    pairs = [
        (a, b)
        for a, b in itertools.product(_first_at_frame(earlier), _first_at_frame(later))
        if ours[a] == theirs[b] and abs(earlier.starts[a] - later.starts[b]) <= drift
    ]
    if not pairs:  # the middle of the longest stretch in which neither hears anything
        marks = sorted([0, *earlier.starts, *later.starts, count])
        middle = sum(max(itertools.pairwise(marks), key=lambda gap: gap[1] - gap[0])) // 2
        return middle, middle
    a, b = max(pairs, key=merit)
    gap = min(heard.starts[at] - (heard.ends[at - 1] if at else 0) for heard, at in ((earlier, a), (later, b)))
    return earlier.starts[a] - max(gap, 0) // 2, later.starts[b] - max(gap, 0) // 2


def _first_at_frame(heard: Heard) -> list[int]:
    """A transducer may say several tokens at one frame, and no seam can lie between those."""
    return [at for at, start in enumerate(heard.starts) if not at or heard.starts[at - 1] < start]
