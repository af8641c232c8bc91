"""Tells whether part of a recording is missing. FFmpeg passes over a hole or an early end without an error."""

from collections.abc import Callable, Iterator
from typing import Any

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

_WITHOUT_LENGTH = ("ogg", "aac", "ac3", "amr", "mpeg", "mpegts")  # formats whose header states no length
_SLACK_SECONDS = 0.1  # encoders differ by a frame in what they count
_CONTAINER_SLACK_SECONDS = 1.0  # a length for all streams together may come from the recorder's clock
_HEADER_BYTES = 512  # the most that lies between two packets of an intact Matroska or Ogg stream
_PADDING_BYTES = 4096
_OGG_HEADER_BYTES = 27
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class DamageError(Exception):
    """Says what is wrong with the file."""


class DamageCheck:
    """Decodes a stream, and raises `DamageError` if any of it is missing.

    `reopen(size)` opens the same bytes again, and tells FFmpeg that the file has that size.
    """

    TAIL_BYTES = 1 << 16  # holds an Ogg page

    def __init__(
        self, container: InputContainer, stream: AudioStream, size: int, reopen: Callable[[int], InputContainer]
    ) -> None:
        self._container = container
        self._stream = stream
        self._size = size
        self._format = container.format.name.partition(",")[0]  # "mov" is MP4 and M4A too, and "matroska" WebM
        self._stated = self._stated_seconds(reopen)
        self._reached = 0.0  # the time at which the packets so far end
        self._packets_end = 0
        self._bytes_were_skipped = False
        if self._format == "wav":  # its size shows a truncation before anything is decoded
            self._require_length(length_of(container, stream.index))

    def frames(self) -> Iterator[av.AudioFrame]:
        """A jump in time is damage if the demuxer skipped bytes too. Otherwise the recorder only paused."""
        end = None
        for frame in self._decoded():
            yield frame
            if frame.time is None:
                continue
            jump = 0.0 if end is None else frame.time - end
            if (self._bytes_were_skipped and jump > _SLACK_SECONDS) or (self._format == "flac" and abs(jump) > 0.001):
                raise DamageError(f"a part is missing after {end:.1f} seconds")
            end = frame.time + frame.samples / frame.sample_rate

    def finish(self, tail: bytes) -> None:
        """The checks after the last frame. `tail` is the file's last TAIL_BYTES."""
        self._require_length(self._reached)
        if self._format == "ogg" and not _ends_with_ogg_page(tail):
            raise DamageError("it is truncated")
        # Browsers state no length. After their last packet comes at most an index, which is small.
        is_fragmented = self._format == "mov" and not self._stream.frames
        is_live = is_fragmented or (self._format == "matroska" and not self._stated)
        if is_live and self._size - self._packets_end > max(self._size / 50, _PADDING_BYTES):
            raise DamageError(f"nothing after {self._reached:.1f} seconds can be read")

    def _require_length(self, seconds: float) -> None:
        is_measured = self._stream.duration is not None or "DURATION" in self._stream.metadata  # Matroska's tag
        is_own_length = is_measured and len(self._container.streams) == 1
        if self._stated - seconds > (_SLACK_SECONDS if is_own_length else _CONTAINER_SLACK_SECONDS):
            raise DamageError(f"it is truncated: {seconds:.1f} of its {self._stated:.1f} seconds are there")

    def _decoded(self) -> Iterator[av.AudioFrame]:
        """Bytes that do not decode are damage, but for an MP3's tags and a little padding at its end."""
        decoder = self._stream.codec_context
        decoder.thread_count = 1
        if decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        undecoded = 0
        for packet in self._packets():
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                if not bytes(packet).startswith(_TAGS):
                    undecoded += packet.size
                if self._format not in ("mp3", "wav") or undecoded > _PADDING_BYTES:
                    raise
                continue
            if undecoded:
                raise DamageError(f"it is corrupt after {self._reached:.1f} seconds")
            yield from frames
        yield from decoder.decode(None)

    def _packets(self) -> Iterator["av.Packet[Any]"]:
        """The audio stream's packets. Those of all streams count toward how far the file reaches."""
        for packet in self._container.demux():
            if not packet.size:
                continue
            if packet.pts is not None and packet.time_base:
                self._reached = max(self._reached, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.pos is not None:
                if self._format in ("matroska", "ogg") and 0 < self._packets_end < packet.pos - _HEADER_BYTES:
                    self._bytes_were_skipped = True
                self._packets_end = max(self._packets_end, packet.pos) + packet.size
            if packet.stream.index != self._stream.index:
                continue
            # A file that was written to a pipe states no length, so its last packet always comes out short.
            if packet.is_corrupt and (self._stated or self._format not in ("wav", "au")):
                raise DamageError("it is truncated or corrupt")
            yield packet

    def _stated_seconds(self, reopen: Callable[[int], InputContainer]) -> float:
        """The length in the header, or 0.

        FFmpeg may report a guess from the file's size instead, so the file is opened again with a false size. Told one
        byte, FFmpeg cannot guess. It believes a WAV's or AVI's header only if the size has room, so those get 1 TiB.
        """
        if self._format in _WITHOUT_LENGTH:
            return 0.0
        if self._format == "mov":
            return length_of(self._container, self._stream.index)
        false_size = 2**40 if self._format in ("wav", "w64", "avi") else 1
        try:
            with reopen(false_size) as header:
                seconds = length_of(header, self._stream.index)
        except (av.FFmpegError, IndexError):
            return 0.0
        # A writer that cannot know the length claims about 2 or 4 GiB. If it claims none, FFmpeg takes the size.
        stated_bytes = seconds * (self._stream.codec_context.bit_rate or 0) / 8
        nearest = round(stated_bytes / 2**31) * 2**31
        return 0.0 if nearest and abs(stated_bytes - nearest) < 2**25 else seconds


def length_of(container: InputContainer, index: int) -> float:
    """The seconds of stream `index`, or else of the whole container, or else 0."""
    stream = container.streams[index]
    if stream.duration is not None and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base


def _ends_with_ogg_page(tail: bytes) -> bool:
    """Ogg states no length. A tag may follow a page that is marked as the last."""
    _, magic, rest = tail.rpartition(b"OggS\0")
    page = magic + rest
    if not magic or len(page) < _OGG_HEADER_BYTES:
        return False
    segment_count = page[_OGG_HEADER_BYTES - 1]
    segment_sizes = page[_OGG_HEADER_BYTES : _OGG_HEADER_BYTES + segment_count]
    size = _OGG_HEADER_BYTES + segment_count + sum(segment_sizes)
    is_marked_last = bool(page[5] & 4)
    return size == len(page) or (size < len(page) and is_marked_last)
