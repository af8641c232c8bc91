"""What ends a generation early: strings, however tokens split them, token ids, and callables."""

import bisect
import numbers
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.errors import InputError

StopCallable = Callable[[NDArray[np.int64]], Any]
Stop = str | int | StopCallable

# A control token has no text. In a stop string it stands as one of these code points, which no decoded text holds.
_SURROGATES = range(0xD800, 0xE000)
SURROGATE = re.compile("[\ud800-\udfff]")


class Stops:
    """The `stop` option, checked and sorted by kind."""

    def __init__(self, stop: Stop | Iterable[Stop] | None) -> None:
        members: list[Any]
        if stop is None:
            members = []
        elif isinstance(stop, str | numbers.Number) or callable(stop):
            members = [stop]
        else:
            members = arguments.items("stop", stop, "strings, token ids or callables")
        strings = []
        ids = []
        callables = []
        for member in members:
            if isinstance(member, str) and member and not SURROGATE.search(member):
                strings.append(member)
            elif isinstance(member, numbers.Integral):
                ids.append(arguments.integer("A stop id", member, least=0))
            elif callable(member) and not isinstance(member, type):
                callables.append(member)
            else:
                raise InputError(
                    "A stop must be a non-empty str, a token id, or a callable (tokens) -> bool, "
                    f"not {reprlib.repr(member)}."
                )
        self.strings: tuple[str, ...] = tuple(strings)
        self.ids = frozenset(ids)
        self.callables: tuple[StopCallable, ...] = tuple(callables)
        self._largest_id = max(ids, default=0)
        self._table: _StopTable | None = None  # the prompts of one batch share it

    def require_in_vocabulary(self, vocab_size: int) -> None:
        if self._largest_id >= vocab_size:
            raise InputError(
                f"The stop id {self._largest_id} is outside the vocabulary. Ids run from 0 to {vocab_size - 1}."
            )

    def finder(self, control: Mapping[int, str]) -> "StopFinder":
        """A finder for one generation. `control` has the spelling of each control token."""
        table = self._table
        if table is None or table.control is not control:
            table = _StopTable(self.strings, control)
            self._table = table
        return StopFinder(table)


class _StopTable:
    """Stop strings in sorted order, where those that begin alike are neighbours."""

    def __init__(self, strings: tuple[str, ...], control: Mapping[int, str]) -> None:
        self.control = control
        self.symbols: dict[int, str] = {}  # the surrogate for each control token that some stop string spells
        joined = "\0".join(strings)
        spelled = {spelling: token for token, spelling in control.items() if spelling in joined} if strings else {}
        if len(spelled) > len(_SURROGATES):
            raise InputError(f"The stop strings spell more than {len(_SURROGATES)} control tokens. Pass their ids.")
        variants = set(strings)  # a model may also write a control token's spelling as plain text
        if spelled:
            self.symbols = {token: chr(code) for token, code in zip(spelled.values(), _SURROGATES, strict=False)}
            pattern = re.compile("|".join(map(re.escape, sorted(spelled, key=len, reverse=True))))
            variants |= {pattern.sub(lambda match: self.symbols[spelled[match[0]]], string) for string in strings}
        self.strings = sorted(variants)
        self.first_characters = {string[0] for string in variants}

    def starting_with(self, text: str) -> str | None:
        """A stop string that begins with `text`: `text` itself, if that is one."""
        index = bisect.bisect_left(self.strings, text)
        if index < len(self.strings) and self.strings[index].startswith(text):
            return self.strings[index]
        return None


class StopFinder:
    """Passes text through, holding back an end that may turn out to begin a stop string."""

    def __init__(self, table: _StopTable) -> None:
        self._table = table
        self._held = ""
        self._open_starts: list[int] = []  # the places in `_held` from which it is the beginning of a stop string
        self.found = False

    def push(self, text: str, token: int | None = None, *, armed: bool = True) -> str:
        """Takes a token's text, and returns what is safe to show. `found` is set once a stop string is complete.

        `armed` is False before `min_tokens`: a stop string that ends in this text is then let through.
        """
        table = self._table
        if not table.strings:
            return text
        if not text and token is not None:
            text = table.symbols.get(token, "")
        known = len(self._held)
        text = self._held + text
        new_starts = [start for start in range(known, len(text)) if text[start] in table.first_characters]
        open_starts = []
        for start in self._open_starts + new_starts:
            for end in range(max(start, known) + 1, len(text) + 1):
                stop = table.starting_with(text[start:end])
                if stop is None:
                    break
                if armed and len(stop) == end - start:
                    self.found = True
                    self._held = text[:start]
                    return self.flush()
            else:  # the text ends inside a possible stop string
                open_starts.append(start)
        cut = open_starts[0] if open_starts else len(text)
        self._held = text[cut:]
        self._open_starts = [start - cut for start in open_starts]
        return self._visible(text[:cut])

    def flush(self) -> str:
        held = self._held
        self._held = ""
        self._open_starts = []
        return self._visible(held)

    def _visible(self, text: str) -> str:
        return SURROGATE.sub("", text) if self._table.symbols else text
