"""Finds stop strings in streamed text, however tokens split them."""

from collections.abc import Iterable

from genloop import arguments
from genloop.errors import InputError


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else arguments.items("stop", () if stop is None else stop, "strings")
    for string in strings:
        if not isinstance(string, str) or not string:
            raise InputError(f"A stop string must be a non-empty str, not {string!r}.")
    return tuple(strings)


class StopFinder:
    """Passes text through, holding back an end that may turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is safe to show. Unless `armed`, a stop string that ends in this text is let through."""
        if not self._stops:
            return text
        known, text = len(self._held), self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop, max(0, known - len(stop) + 1))) >= 0]
        if armed and starts:
            self.found, self._held = True, ""
            return text[: min(starts)]
        open_starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(open_starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
