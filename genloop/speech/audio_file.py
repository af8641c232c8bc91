"""Decodes an audio file, or the sound of a video, a block at a time."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.speech.damage import DamageCheck, DamageError, length_of

BLOCK_FRAMES = 1 << 16
MAX_GAP_SECONDS = 3600
_MIN_GAP_SECONDS = 0.5  # timestamps jitter by less
# FFmpeg's demuxers for recordings. Its others include playlists and scripts, which name further files and URLs.
_DEMUXERS = "wav,w64,aiff,au,caf,nistsphere,flac,mp3,aac,ac3,amr,ogg,mov,matroska,asf,avi,flv,mpeg,mpegts"
_REMEDY = "Fetch it again, or convert it with `ffmpeg -i FILE audio.wav`."

Block = tuple[NDArray[Any], int]  # [frames, channels], and their rate


class _FileView:
    """A file from `start` on, for FFmpeg's callbacks. It has no name, so the content alone tells the format.

    A callback cannot raise, so a failure is kept for later.
    """

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._position = 0
        self.size = size
        self.failure: Exception | None = None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        position = origins[whence] + offset
        if not 0 <= position < 2**43:  # some file systems refuse to seek as far as a damaged header may point
            return -1
        self._position = position
        return position

    def read(self, count: int) -> bytes:
        try:
            self._file.seek(self._start + self._position)
            data = self._file.read(count)
        except Exception as error:
            self.failure = error
            return b""
        self._position += len(data)
        return data

    def open(self) -> InputContainer:
        options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
        return av.open(self, "r", container_options=options, metadata_errors="replace")


class AudioFile:
    """`seconds` is an estimate of the length, and 0 if there is none."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._name = name
        self.seconds = 0.0

    def blocks(self) -> Generator[Block]:
        # Decoding runs on another thread, since a Ctrl-C inside one of PyAV's callbacks would pass for
        # the end of the file.
        with contextlib.closing(self._blocks()) as blocks, ThreadPoolExecutor(1) as worker:
            while block := worker.submit(next, blocks, None).result():
                yield block

    def _blocks(self) -> Generator[Block]:
        try:
            with self._seekable() as file, contextlib.closing(self._pieces(file)) as pieces:
                yield from _joined(pieces)
        except av.error.PatchWelcomeError as error:
            raise InputError(
                f"{self._name} joins recordings that differ in rate or channels, or is damaged. Pass them one by one."
            ) from error
        except (DamageError, av.FFmpegError) as error:
            cause = error if isinstance(error, DamageError) else "it is truncated or corrupt"
            raise InputError(f"{self._name} is damaged: {cause}. {_REMEDY}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{self._name} is open as text. Open it with mode 'rb'.") from error
        except OSError as error:
            raise InputError(f"{self._name} cannot be read: {error.strerror or error}.") from error

    @contextlib.contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        if getattr(self._file, "closed", False):
            raise InputError(f"{self._name} is closed. Pass an open file, or its path.")
        if hasattr(self._file, "seekable") and self._file.seekable():
            yield self._file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(getattr(self._file, "buffer", self._file), copy)
            copy.seek(0)
            yield copy

    def _pieces(self, file: IO[bytes]) -> Generator[Block]:
        """The samples in the small frames that the codec gives."""
        start = file.tell()
        head = file.read(1)
        if not isinstance(head, bytes):
            raise InputError(f"{self._name} is open as text. Open it with mode 'rb'.")
        if not head:
            raise InputError(f"{self._name} is empty. Pass a file that holds audio.")
        file.seek(0, os.SEEK_END)
        view = _FileView(file, start, file.tell() - start)
        try:
            with self._open(view) as container:
                stream = self._audio_stream(container)
                self.seconds = length_of(container, stream.index)
                check = DamageCheck(container, stream, view.size, lambda size: _FileView(file, start, size).open())
                yield from _with_gaps_filled(check.frames(), (container.start_time or 0) / av.time_base)
                file.seek(max(start + view.size - check.TAIL_BYTES, start))
                check.finish(file.read(check.TAIL_BYTES))
        finally:
            if view.failure:
                raise view.failure

    def _open(self, view: _FileView) -> InputContainer:
        try:
            return view.open()
        except av.FFmpegError as error:
            raise InputError(
                f"{self._name} is not audio in a format such as WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM, or it is "
                f"damaged or unfinished. Playlists are not followed. {_REMEDY}"
            ) from error

    def _audio_stream(self, container: InputContainer) -> AudioStream:
        """The default track, or else the first."""
        if not container.streams.audio:
            raise InputError(f"{self._name} has no audio track. Pass a recording with sound.")
        streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
        if not streams:
            raise InputError(f"{self._name} is damaged, or its codec is unknown to FFmpeg. Export it as WAV or FLAC.")
        return max(streams, key=lambda stream: av.stream.Disposition.default in stream.disposition)


def _with_gaps_filled(frames: Iterable[av.AudioFrame], origin: float) -> Iterator[Block]:
    """Fills gaps in the timestamps with silence, so that a transcript's times are those that a player shows."""
    now = origin
    for frame in frames:
        gap = 0.0 if frame.time is None else frame.time - now
        if gap > MAX_GAP_SECONDS:
            raise DamageError(f"its time jumps by {gap:,.0f} seconds, past the limit of {MAX_GAP_SECONDS:,}")
        if gap > _MIN_GAP_SECONDS:
            missing = round(gap * frame.sample_rate)
            for start in range(0, missing, BLOCK_FRAMES):
                yield np.zeros((min(missing - start, BLOCK_FRAMES), 1), np.float32), frame.sample_rate
            now += gap
        now += frame.samples / frame.sample_rate
        array = frame.to_ndarray()
        samples = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
        yield samples, frame.sample_rate


def _joined(pieces: Iterable[Block]) -> Iterator[Block]:
    """Joins neighbours with the same rate, channels and type into blocks of at least BLOCK_FRAMES."""
    for (rate, _, _), run in itertools.groupby(pieces, lambda piece: (piece[1], piece[0].shape[1], piece[0].dtype)):
        held = []
        frames = 0
        for samples, _ in run:
            held.append(samples)
            frames += len(samples)
            if frames >= BLOCK_FRAMES:
                yield np.concatenate(held), rate
                held = []
                frames = 0
        if frames:
            yield np.concatenate(held), rate
