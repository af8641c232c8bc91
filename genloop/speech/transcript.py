"""What transcribing returns, and the formats in which it is written."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from genloop import arguments
from genloop.errors import InputError

FORMATS = ("text", "srt", "vtt", "json")
OnProgress = Callable[[float, float], object]  # seconds done, and seconds in all as far as that is known


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of speech. Times are seconds from the start of the audio."""

    start: float
    end: float
    text: str
    tokens: tuple[int, ...] = ()  # of the text alone
    logprobs: tuple[float, ...] = ()
    token_times: tuple[float, ...] | None = None  # when each token starts, if the model tells


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    segments: tuple[Segment, ...]
    language: str | None = None  # the spoken one, if the model tells
    duration: float = 0.0  # of the audio, in seconds
    parsed: Any = None  # under a constraint, the whole value

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(token for segment in self.segments for token in segment.tokens)

    def format(self, kind: str = "text") -> str:
        """The content of a "text", "srt", "vtt" or "json" file."""
        if arguments.choice("The format", kind, FORMATS) == "text":
            return self.text and self.text + "\n"
        if kind == "json":
            segments = list(map(dataclasses.asdict, self.segments))
            content = {"text": self.text, "language": self.language, "duration": self.duration, "segments": segments}
            return json.dumps(content, ensure_ascii=False) + "\n"
        mark, escape = (",", _srt_text) if kind == "srt" else (".", _vtt_text)
        cues = [
            f"{_clock(segment.start, mark)} --> {_clock(max(segment.end, segment.start + 0.001), mark)}\n{text}\n\n"
            for segment in self.segments
            if (text := escape(" ".join(segment.text.replace("\0", "").split())))  # an empty line would end the cue
        ]
        if kind == "vtt":
            return "WEBVTT\n\n" + "".join(cues)
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def checked_progress(progress: OnProgress | None) -> OnProgress:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a callable (seconds done, seconds in all), not {progress!r}.")
    return progress or (lambda done, total: None)


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"


def _vtt_text(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _srt_text(text: str) -> str:
    """SRT has no escapes, so an invisible word joiner breaks up whatever a player would take for an arrow or a tag."""
    return text.replace("-->", "--\u2060>").replace("<", "<\u2060").replace("{\\", "{\u2060\\")
