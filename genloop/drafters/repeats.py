"""Finds where a history's last tokens occurred before, and lets those places vote on what comes next.

Tokens are held as strings, one character for each. Python searches a string at the speed of C, so a history needs no
index, and nothing has to be undone after a rewind.
"""

import bisect
import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

BREAK = "\0"  # stands between two texts. Token t is the character t + 1

# A text, the position in it of the token that followed, how many tokens matched, and whether the text is the history.
Match = tuple[str, int, int, bool]

LONGEST_MATCH = 16
_SORTED_BY = 8  # tokens before each position of an `Index`
_LONGEST_CYCLE = 64  # no draft is long enough to come round a longer one
_VOTERS = 6  # matches that one search gives at most

_OTHER_TEXT = 0.5  # a vote weighs its match's length squared, and this share of that outside the history
# Fitted to SmolLM2's greedy answers by bench/calibrate.py.
WEIGHTS = (-1.53, 1.31, 0.67, 1.45, 1.08)  # of `_features`, in the log-odds that the winner is right


def as_text(tokens: ArrayLike) -> str:
    codes = np.array(tokens, np.uint32)
    codes += 1
    return str(codes.view(f"U{len(codes)}").item()) if len(codes) else ""


def search(text: str, history: str) -> list[Match]:
    """The latest places in `text` that end as `history` does. Longer matches are sought where short ones abound."""
    places = _latest(text, history[-2:]) if len(history) > 1 else []
    if len(places) == _VOTERS:
        places = list({*places, *_latest(text, history[-4:]), *_latest(text, history[-LONGEST_MATCH:])})
    elif not places and history:
        places = _latest(text, history[-1])
    return [(text, place, _matched(text, place, history), text is history) for place in places]


class Index:
    """A long text that never changes, with its positions sorted by the tokens before them: at most 8 bytes a token."""

    def __init__(self, text: str = "") -> None:
        self.text = BREAK * _SORTED_BY + text
        codes = np.array([self.text + " "]).view(np.uint32)[:-1]  # NumPy would drop a last NUL
        places = np.flatnonzero(codes)
        contexts = np.lib.stride_tricks.sliding_window_view(codes, _SORTED_BY)[places - _SORTED_BY, ::-1]
        order = np.ascontiguousarray(contexts).view(f"U{_SORTED_BY}").ravel().argsort(kind="stable")
        self._places = places[order].astype(np.int32).data

    def search(self, history: str) -> list[Match]:
        """The longest matches, which are the neighbours of the place where `history` would be sorted in."""
        if not self._places:
            return []
        text = self.text
        middle = bisect.bisect(
            self._places, history[-_SORTED_BY:][::-1], key=lambda place: text[place - _SORTED_BY : place][::-1]
        )
        neighbours = self._places[max(middle - _VOTERS // 2, 0) : middle + _VOTERS // 2]
        return [(text, place, length, False) for place in neighbours if (length := _matched(text, place, history))]


def continuation(matches: list[Match]) -> Iterator[tuple[int, tuple[float, ...]]]:
    """Token after token, the winner of the matches' vote and its features. Only those that voted for it go on."""
    while matches:
        votes: dict[str, float] = {}
        for text, place, length, is_own in matches:
            follower = text[place]
            votes[follower] = votes.get(follower, 0) + length * length * (1 if is_own else _OTHER_TEXT)
        votes.pop(BREAK, None)
        if not votes:
            return
        winner = max(votes, key=votes.__getitem__)
        voters = [match for match in matches if match[0][match[1]] == winner]
        yield ord(winner) - 1, _features(voters, votes[winner] / sum(votes.values()))
        matches = _advanced(voters)


def confidence(features: Iterable[float], weights: Iterable[float] = WEIGHTS) -> float:
    return 1 / (1 + math.exp(-sum(map(float.__mul__, features, weights))))


def _features(voters: list[Match], share: float) -> tuple[float, ...]:
    """`share` is theirs of the votes. A match in the history itself says more, the shorter it is."""
    _, _, lengths, are_own = zip(*voters, strict=True)
    longest = max(lengths)
    return 1.0, math.log(longest), math.log(len(voters)), math.log(share), any(are_own) / math.sqrt(longest)


def _advanced(matches: list[Match]) -> list[Match]:
    """One token on. A match near the history's end runs on into the draft, as a cycle does."""
    advanced: list[Match] = []
    for text, place, length, is_own in matches:
        longer = min(length + 1, LONGEST_MATCH)
        if is_own and len(text) - place <= _LONGEST_CYCLE:
            advanced.append((text[place + 1 :] + text[place], 0, longer, is_own))
        elif place + 1 < len(text):
            advanced.append((text, place + 1, longer, is_own))
    return advanced


def _latest(text: str, ending: str) -> list[int]:
    """The positions just after the last few occurrences of `ending` that something follows."""
    places: list[int] = []
    end = len(text)
    while len(places) < _VOTERS:
        start = text.rfind(ending, 0, end - 1)
        if start < 0:
            break
        end = start + len(ending)
        places.append(end)
    return places


def _matched(text: str, place: int, history: str) -> int:
    """How many tokens before `place` equal the history's last ones."""
    most = min(place, len(history), LONGEST_MATCH)
    length = 0
    while length < most and text[place - 1 - length] == history[-1 - length]:
        length += 1
    return length
