"""Decodes an audio file a block at a time."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.speech.containers import DamageError, Span, View, spans

BLOCK_VALUES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1
_KNOWN_STARTS = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"ID3", b"FORM", b"\xff\xfb", b"\xff\xf3", b"\xff\xe3")
_UNSUPPORTED = (1, 4, 18)  # libsndfile's codes for an unknown format, and for an encoding that it lacks
# What libsndfile only logs: a hole in an Ogg stream, and a truncated AIFF, W64 or RF64.
_LOGGED_DAMAGE = re.compile(r"reports a hole|Corrupted bitstream|(SSND|riff) : [1-9]\d* \(should be|Calculated frame")


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        return False  # or soundfile seeks after every read, which upsets the MP3 decoder


class AudioFile:
    """`seconds` is the length as far as the headers tell, and 0 if they do not."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name, self.seconds = file, name, 0.0

    def blocks(self) -> Generator[tuple[NDArray[np.float32], int]]:
        """`[frames, channels]`, and their rate."""
        # On another thread, since a Ctrl-C inside one of libsndfile's callbacks would pass for the end of the file.
        with contextlib.closing(self._decoded()) as blocks, ThreadPoolExecutor(1) as worker:
            while block := worker.submit(next, blocks, None).result():
                yield block

    def _decoded(self) -> Generator[tuple[NDArray[np.float32], int]]:
        try:
            with self._seekable() as file:
                start, head = file.tell(), file.read(12)
                if not isinstance(head, bytes):
                    raise InputError(f"{self._name} is open as text. Open it with mode 'rb'.")
                if not head:
                    raise InputError(f"{self._name} is empty. Pass a file that holds audio.")
                file.seek(0, os.SEEK_END)
                for span in spans(file, start, file.tell()):
                    yield from self._stream(file, span, head)
        except DamageError as error:
            raise InputError(
                f"{self._name} is damaged: {error}. Fetch it again, or save what is left with "
                "`ffmpeg -i FILE audio.wav`."
            ) from error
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

    def _stream(self, file: IO[bytes], span: Span, head: bytes) -> Iterator[tuple[NDArray[np.float32], int]]:
        view, count = View(file, span), 0
        sound: Any = None
        try:
            with _Forward(view) as sound:
                stated = sound.frames if span.states_length and sound.frames != _UNKNOWN_LENGTH else 0
                self.seconds += stated / sound.samplerate
                while len(block := sound.read(BLOCK_VALUES // sound.channels, "float32", always_2d=True)):
                    count += len(block)
                    if view.failure or _LOGGED_DAMAGE.search(sound.extra_info):
                        raise DamageError("parts of it are missing")
                    yield block, sound.samplerate
        except soundfile.LibsndfileError as error:
            if sound is None and (not head.startswith(_KNOWN_STARTS) or error.code in _UNSUPPORTED):
                raise InputError(
                    f"{self._name} is not WAV, FLAC, MP3 or Ogg audio, or its header is damaged. Convert it with "
                    "`ffmpeg -i FILE audio.wav`."
                ) from error
            where = "its header is cut off or corrupt" if sound is None else "it is truncated or corrupt"
            raise DamageError(where) from error
        finally:
            if view.failure:
                raise view.failure
        if stated - count > sound.samplerate // 10:  # encoders differ by a frame in what they count
            rate = sound.samplerate
            raise DamageError(f"it is truncated: {count / rate:.1f} of its {stated / rate:.1f} seconds are there")
