"""Whisper's rules, as processors. They read only the history from `start` on, so beams and drafts need no notice."""

import math
from collections.abc import Sequence

import numpy as np

from genloop.arrays import Logits, Tokens
from genloop.sampling.sampler import log_normalizer
from genloop.speech.whisper.vocabulary import Vocabulary

_LATEST_FIRST_TICK = 50


class Suppress:
    """Bans some tokens always, and others as the first."""

    def __init__(self, always: Sequence[int], first: Sequence[int], start: int) -> None:
        self._always, self._first, self._start = np.array(always, np.intp), np.array([*always, *first], np.intp), start

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        logits[self._first if len(tokens) == self._start else self._always] = -math.inf
        return logits


class Timestamps:
    """Keeps the output to `<time> text <time>`, over and over, with times that never go back."""

    def __init__(self, vocabulary: Vocabulary, start: int) -> None:
        self._vocabulary, self._start = vocabulary, start

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        zero, own = self._vocabulary.first_time, tokens[self._start :]
        logits[self._vocabulary.no_timestamps] = -math.inf
        if not len(own):
            logits[:zero] = logits[zero + _LATEST_FIRST_TICK + 1 :] = -math.inf
            return logits
        latest = int(own.max())  # any timestamp is above all text
        if own[-1] < zero:
            logits[zero : latest + 1] = -math.inf
        elif len(own) == 1 or own[-2] >= zero:  # a segment has just begun
            logits[zero:] = -math.inf
        else:  # one has just ended
            logits[: self._vocabulary.end] = logits[zero:latest] = -math.inf
        times = logits[zero:]
        if times.max(initial=-math.inf) > -math.inf and log_normalizer(times) > logits[:zero].max():
            logits[:zero] = -math.inf  # some timestamp is likelier than any one piece of text
        return logits
