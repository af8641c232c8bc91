"""What transcribing returns, and the formats in which it is written."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from genloop import arguments
from genloop.errors import InputError

FORMATS = ("text", "srt", "vtt", "json")
OnProgress = Callable[[float, float], object]  # seconds done, and seconds in all as far as that is known
# A terminal's escape sequences, each as a whole, and any other control character that is not white space.
_CONTROLS = re.compile(
    r"(\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|(\x1b[]PX^_]|[\x90\x98\x9d-\x9f])[^\a\x1b\x90-\x9f]*(\a|\x1b\\|\x9c)"
    r"|[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]"
)


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of speech. Times are seconds from the start of the audio."""

    start: float
    end: float
    text: str
    tokens: tuple[int, ...] = ()  # of the text alone
    logprobs: tuple[float, ...] = ()
    token_times: tuple[float, ...] | None = None  # when each token starts, if the model tells

    def __repr__(self) -> str:
        return f"<Segment from {self.start:.2f} to {self.end:.2f} s: {arguments.abridged(self.text)}>"


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    segments: tuple[Segment, ...]
    language: str | None = None  # the spoken one, if the model tells
    duration: float = 0.0  # of the audio, in seconds
    parsed: Any = None  # under a constraint, the whole value
    skipped: tuple[tuple[float, float], ...] = ()  # the start and end of each span that was taken for silence or noise

    def __repr__(self) -> str:
        text = arguments.abridged(self.text)
        return f"<Transcript of {self.duration:.1f} s in {len(self.segments)} segments: {text}>"

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(token for segment in self.segments for token in segment.tokens)

    def format(self, kind: str = "text") -> str:
        """The content of a "text", "srt", "vtt" or "json" file."""
        if arguments.choice("The format", kind, FORMATS) == "text":
            return self.text + "\n" if self.text else ""
        if kind == "json":
            segments = list(map(dataclasses.asdict, self.segments))
            content = {"text": self.text, "language": self.language, "duration": self.duration, "segments": segments}
            return json.dumps(content | {"skipped": self.skipped}, ensure_ascii=False) + "\n"
        decimal_mark = "," if kind == "srt" else "."
        escape = _srt_text if kind == "srt" else _vtt_text
        cues = []
        for segment in self.segments:
            line = " ".join(without_controls(segment.text).split())  # one line, since an empty one would end the cue
            if line:
                start = _clock(segment.start, decimal_mark)
                end = _clock(max(segment.end, segment.start + 0.001), decimal_mark)
                cues.append(f"{start} --> {end}\n{escape(line)}\n\n")
        if kind == "vtt":
            return "WEBVTT\n\n" + "".join(cues)
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


class SkippedSpans:
    """Collects `Transcript.skipped`. Spans come in order, and those that touch are joined."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    @property
    def spans(self) -> tuple[tuple[float, float], ...]:
        return tuple((round(start, 3), round(end, 3)) for start, end in self._spans)

    def add(self, start: float, end: float) -> None:
        if end <= start:
            return
        if self._spans and start <= self._spans[-1][1]:
            start = self._spans.pop()[0]
        self._spans.append((start, end))


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)


def checked_progress(progress: OnProgress | None) -> OnProgress:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a callable (seconds done, seconds in all), not {progress!r}.")
    return progress or (lambda done, total: None)


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"


def _vtt_text(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _srt_text(text: str) -> str:
    """SRT has no escapes, so an invisible word joiner breaks up whatever a player would take for an arrow or a tag."""
    return text.replace("-->", "--\u2060>").replace("<", "<\u2060").replace("{\\", "{\u2060\\")
