"""Decodes one window, and again at rising temperatures while the result looks like a failure."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

from genloop import arguments
from genloop.core.context import Context
from genloop.core.state import SequenceState
from genloop.decoding.beams import checked_width, search
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.decoding.run import Run, Stream
from genloop.errors import InputError
from genloop.sampling.sampler import Chooser, Processor, Sampler, checked_processors, greedy
from genloop.speech.choosing import processed

FALLBACK = (0.2, 0.4, 0.6, 0.8, 1.0)
GENERATE_OPTIONS = ("max_tokens", "min_tokens", "sampler", "stop", "constraint", "drafter", "draft_tokens")
# The thresholds of the Whisper paper.
REPETITIVE = 2.4  # how well the text compresses
UNSURE = -1.0  # the mean log-probability
_CONTROL_TOKEN = re.compile(r"<\|[\w.]+\|>")


def is_unsure(result: Generation) -> bool:
    return sum(result.logprobs) < UNSURE * len(result.logprobs)


def is_repetitive(text: str) -> bool:
    return len(data := text.encode()) > REPETITIVE * len(zlib.compress(data))


class Attempts:
    """The ways to decode a window, in the order in which they are tried. Checked before any audio is read."""

    def __init__(
        self,
        beams: int | None,
        processors: Iterable[Processor],
        fallback: Iterable[float] | None,
        seed: int,
        options: dict[str, Any],
    ) -> None:
        self._options: dict[str, Any] = {"max_tokens": 2**31} | options  # the context ends it first
        checked = Options(**self._options)
        self.stops = checked.stops
        if self.stops.ids or self.stops.callables or any(map(_CONTROL_TOKEN.search, self.stops.strings)):
            raise InputError(
                "transcribe stops only at strings of the transcript's text, not at token ids, control tokens or "
                "callables. Pass strings, or use model.sequence(source=...).generate."
            )
        self._options["stop"] = ()  # `generate` would find one in the spelling of a timestamp
        self._sampler: Chooser | None = self._options.pop("sampler", None)
        self._processors = checked_processors(processors)
        self._beams = None if beams is None else checked_width("beams", beams)
        if self._beams and (self._sampler or checked.drafter or checked.min_tokens):
            raise InputError("beams does not go with a sampler, a drafter or min_tokens. Leave those out.")
        if fallback is None:
            fallback = () if self._sampler or checked.constraint else FALLBACK
        self.may_repeat = self._sampler is None  # the first attempt. A sampler of the user's is asked only once
        seed = arguments.integer("seed", seed, least=0)
        temperatures = arguments.items("fallback", fallback, "temperatures")
        self._fallback = [Sampler(each, seed=seed).spawn(index) for index, each in enumerate(temperatures)]

    @property
    def temperatures(self) -> list[float]:
        return [0.0, *(sampler.temperature for sampler in self._fallback)]

    def decode(self, attempt: int, context: Context, state: SequenceState, rules: list[Processor]) -> Generation:
        """The state keeps its tokens."""
        processors = (*rules, *self._processors)
        if self._beams and not attempt:
            return search(context, state, Options(**self._options), self._beams, processors)[0]
        choose = self._fallback[attempt - 1] if attempt else self._sampler or greedy
        start = state.length
        result = Stream(Run(context, state, Options(sampler=processed(processors, choose), **self._options))).finish()
        state.truncate(start)
        return result
