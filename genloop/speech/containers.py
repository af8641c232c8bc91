"""Where the audio lies in a file.

libsndfile reads a truncated file without a word, stops after the first of several joined MP3 or Ogg streams, and
guesses the length of an MP3 that does not state it. So it is given one stream at a time, with a header it can trust.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

_UNSTATED = 0x7FFF0000  # a WAV that was written to a pipe claims at least this many bytes
_MP3_RATES = (44100, 48000, 32000)


class DamageError(Exception):
    """Says what is wrong with the file."""


@dataclass(frozen=True)
class Span:
    """One stream: `head`, and then the file's bytes from `start` to `end`."""

    start: int
    end: int
    head: bytes = b""
    states_length: bool = True


class View:
    """A span as a file, for libsndfile's callbacks. They cannot raise, so a failure is kept for later."""

    def __init__(self, file: IO[bytes], span: Span) -> None:
        self._file, self._span, self._at = file, span, 0
        self._size = len(span.head) + span.end - span.start
        self.failure: Exception | None = None

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        span, count = self._span, max(min(len(buffer), self._size - self._at), 0)
        data = span.head[self._at : self._at + count]
        try:
            if len(data) < count:
                data += _read(self._file, span.start + self._at + len(data) - len(span.head), count - len(data))
        except Exception as error:
            self.failure = error
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def spans(file: IO[bytes], start: int, end: int) -> list[Span]:
    head = _read(file, start, 12)
    if head[:4] == b"RIFF" and head[8:] == b"WAVE":
        return [_wav(file, start, end)]
    found = _ogg(file, start, end) if head[:4] == b"OggS" else _mp3(file, start, end)
    return list(found) or [Span(_after_tags(file, start), end)]


def _read(file: IO[bytes], at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _wav(file: IO[bytes], start: int, end: int) -> Span:
    at = start + 12
    while len(chunk := _read(file, at, 8)) == 8 and chunk[:4].strip(b"\0"):
        name, size = struct.unpack("<4sI", chunk)
        if name != b"data":
            at += 8 + size + size % 2
            continue
        left = end - at - 8
        if not size and int.from_bytes(_read(file, start + 4, 4), "little") != end - start - 8:  # never filled in
            return Span(at + 8, end, _read(file, start, at + 4 - start) + b"\xff" * 4)
        if left + 1 < size < _UNSTATED:
            raise DamageError(f"it is truncated: {left:,} of its {size:,} bytes of samples are there")
        break
    return Span(start, end)


def _ogg(file: IO[bytes], start: int, end: int) -> Iterator[Span]:
    at, ended = start, False
    while at < end:
        page = _read(file, at, 27 + 255)
        if len(page) < 27 or page[:4] != b"OggS":
            if ended:  # a tag
                break
            raise DamageError(f"it is truncated or corrupt at byte {at:,}")
        if ended and page[5] & 2:
            yield Span(start, at)
            start = at
        at, ended = at + 27 + page[26] + sum(page[27 : 27 + page[26]]), bool(page[5] & 4)
    if at > end:
        raise DamageError("it is truncated")
    yield Span(start, at)


def _after_tags(file: IO[bytes], at: int) -> int:
    while True:
        tag = _read(file, at, 256)
        if tag[:3] == b"ID3" and len(tag) >= 10:
            at += (20 if tag[5] & 16 else 10) + sum((byte & 127) << 7 * i for i, byte in enumerate(tag[9:5:-1]))
        elif tag[:8] == b"APETAGEX":
            at += 32 + int.from_bytes(tag[12:16], "little")
        elif tag[:3] == b"TAG":
            at += 128
        elif at and tag[:1] == b"\0":  # padding
            at += len(tag) - len(tag.lstrip(b"\0"))
        else:
            return at


def _mp3(file: IO[bytes], start: int, end: int) -> Iterator[Span]:
    while (start := _after_tags(file, start)) < end:
        frame = _read(file, start, 64)
        if len(frame) < 64 or frame[0] != 0xFF or frame[1] & 0xE6 != 0xE2 or frame[2] & 12 == 12:
            return  # no frame of layer III
        version, mono = frame[1] >> 3 & 3, frame[3] >> 6 == 3
        at = 4 + ((32, 17) if version == 3 else (17, 9))[mono]
        name, flags, frames, size = struct.unpack_from(">4sIII", frame, at)
        if name not in (b"Xing", b"Info") or not flags & 1 or not frames:
            # A first frame, at the highest bit rate, that claims more frames than the file has room for.
            header = bytes([0xFF, frame[1] | 1, frame[2] & 12 | 0xE0, frame[3]]).ljust(at, b"\0")
            header += struct.pack(">4sII", b"Xing", 1, min((end - start) // 16, 2**31 - 1))
            rate = _MP3_RATES[frame[2] >> 2 & 3] >> {3: 0, 2: 1}.get(version, 2)
            length = (144 * 320_000 if version == 3 else 72 * 160_000) // rate
            yield Span(start, end, header.ljust(length, b"\0"), states_length=False)
            return
        stop = min(start + size, end) if flags & 2 and size else end
        yield Span(start, stop)
        start = stop
