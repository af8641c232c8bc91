"""Encodes audio of any length in overlapping chunks, and picks the frames of each that are to be decoded.

A model emits a token some frames late near a chunk's start, and early near its end, so no fixed frame is a safe place
to change from one chunk to the next. The seam (:) is put just before a token that both chunks emit:

    chunk 1   ... take  away  your : f re ed om  to |
    chunk 2                  |   your : f re ed om  to  sh are ...
"""

import itertools
from collections.abc import Callable, Iterator

from genloop.speech.audio import RATE, Audio
from genloop.speech.loudness import is_silent
from genloop.speech.parakeet.decoding import Hypothesis
from genloop.speech.parakeet.encoder import FrameEncoder, Frames
from genloop.speech.transcript import SkippedSpans

_MIN_OVERLAP_SECONDS = 2.4
_MAX_DRIFT_SECONDS = 0.8  # between the times that two chunks give one token
_NEIGHBOURS = 3  # how many tokens on each side of a seam are compared


def encode_in_chunks(
    audio: Audio,
    encoder: FrameEncoder,
    chunk_seconds: float,
    decode_alone: Callable[[Frames], Hypothesis],
    skipped: SkippedSpans,
) -> Iterator[tuple[int, Frames]]:
    """Yields runs of frames in order, each after the index of its first frame in the whole recording.

    A silent chunk is not encoded, and is added to `skipped`.
    """
    frame_samples = encoder.settings.frame_samples
    chunk_frames = max(round(chunk_seconds * RATE / frame_samples), 2)
    chunk_samples = chunk_frames * frame_samples
    min_overlap = round(_MIN_OVERLAP_SECONDS * RATE / frame_samples)
    overlap = min(max(chunk_frames // 5, min_overlap), chunk_frames // 2)
    stride = chunk_frames - overlap
    max_drift = _MAX_DRIFT_SECONDS * RATE / frame_samples

    tail = None  # the previous chunk's frames that overlap this chunk
    for first_frame in itertools.count(0, stride):
        start = first_frame * frame_samples
        samples = audio.read(start, chunk_samples + 1)  # one more sample tells whether the audio goes on
        is_last = len(samples) <= chunk_samples
        samples = samples[:chunk_samples]
        if len(samples) >= 2 * encoder.settings.features.hop and not is_silent(samples):
            frames = encoder.encode(samples)
        else:
            frames = None
            skipped.add(start / RATE, (start + len(samples)) / RATE)

        resume = 0
        if tail is not None:
            leave = len(tail)
            if frames is not None:
                earlier = decode_alone(tail)
                later = decode_alone(frames[: len(tail)])
                leave, resume = _seam(earlier, later, len(tail), max_drift)
            yield first_frame, tail[:leave]
        if frames is not None:
            end = len(frames) if is_last else stride
            yield first_frame + resume, frames[resume:end]
        if is_last:
            return
        tail = None if frames is None else frames[stride:]


def _seam(earlier: Hypothesis, later: Hypothesis, overlap: int, max_drift: float) -> tuple[int, int]:
    """The frames at which to leave the earlier chunk and to resume in the later one, counted from the overlap's start.

    `earlier` and `later` are what each chunk alone makes of the `overlap` frames.
    """
    earlier_tokens = earlier.tokens
    later_tokens = later.tokens

    def merit(pair: tuple[int, int]) -> tuple[int, float]:
        """First the neighbouring tokens should agree. Then the times should, and lie near the overlap's middle."""
        a, b = pair
        before = min(a, b, _NEIGHBOURS)
        after = min(len(earlier_tokens) - a, len(later_tokens) - b, _NEIGHBOURS)
        matches = [earlier_tokens[a + shift] == later_tokens[b + shift] for shift in range(-before, after)]
        drift = abs(earlier.starts[a] - later.starts[b])
        off_centre = abs(earlier.starts[a] - overlap / 2)
        return matches.count(True) - matches.count(False), -drift - off_centre / 8

    # The indices, in each hypothesis, of a token that both have at about the same time.
    pairs = [
        (a, b)
        for a, b in itertools.product(_first_at_each_frame(earlier), _first_at_each_frame(later))
        if earlier_tokens[a] == later_tokens[b] and abs(earlier.starts[a] - later.starts[b]) <= max_drift
    ]
    if not pairs:  # use the middle of the longest stretch in which neither chunk emits anything
        bounds = sorted([0, *earlier.starts, *later.starts, overlap])
        gap_start, gap_end = max(itertools.pairwise(bounds), key=lambda gap: gap[1] - gap[0])
        middle = (gap_start + gap_end) // 2
        return middle, middle
    a, b = max(pairs, key=merit)
    pause = min(_pause_before(earlier, a), _pause_before(later, b))
    return earlier.starts[a] - pause // 2, later.starts[b] - pause // 2


def _pause_before(hypothesis: Hypothesis, index: int) -> int:
    """How many frames lie between a token and the one before it."""
    previous_end = hypothesis.ends[index - 1] if index else 0
    return max(hypothesis.starts[index] - previous_end, 0)


def _first_at_each_frame(hypothesis: Hypothesis) -> list[int]:
    """Indices of tokens. A transducer may emit several at one frame, and no seam can lie between those."""
    starts = hypothesis.starts
    return [index for index, start in enumerate(starts) if index == 0 or starts[index - 1] < start]
