"""Groups timed tokens into segments that suit subtitles."""

import itertools
from collections.abc import Iterator

from genloop.speech.parakeet.pieces import Pieces
from genloop.speech.parakeet.walks import Heard
from genloop.speech.transcript import Segment

PAUSE_SECONDS = 0.8
LONGEST_SECONDS = 8.0
_STOPS = (".", "?", "!", "\u3002", "\uff1f", "\uff01")


def segments(heard: Heard, pieces: Pieces, frame_seconds: float, duration: float) -> Iterator[Segment]:
    """One ends with a sentence, at a pause, or when it has grown long, but never inside a word."""
    tokens, cuts = heard.tokens, [0]
    starts, ends = (
        [min(round(frame * frame_seconds, 3), duration) for frame in each] for each in (heard.starts, heard.ends)
    )
    for index in range(1, len(tokens)):
        if pieces.starts_word(tokens[index]) and (
            pieces.spellings[tokens[index - 1]].endswith(_STOPS)
            or starts[index] - ends[index - 1] >= PAUSE_SECONDS
            or starts[index] - starts[cuts[-1]] >= LONGEST_SECONDS
        ):
            cuts.append(index)
    for part in itertools.starmap(slice, itertools.pairwise([*cuts, len(tokens)]) if tokens else ()):
        end = min([ends[part][-1], *starts[part.stop : part.stop + 1]])
        own_tokens, times = tuple(tokens[part]), tuple(starts[part])
        yield Segment(times[0], end, pieces.decode(own_tokens), own_tokens, tuple(heard.logprobs[part]), times)
