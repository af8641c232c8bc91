"""A command's standard streams. A terminal gets no control characters, and a pipe gets the text as it is."""

import contextlib
import errno
import io
import logging
import os
import stat
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from genloop.errors import InputError

# Each character is replaced alone, so an escape sequence is harmless however tokens split it.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_CONTROLS[ord("\r")] = ""


def visible(text: str) -> str:
    """With control characters spelt out, so that a terminal shows them and does not obey them."""
    return text.translate(_CONTROLS)


def report(message: str) -> None:
    """One line on stderr, which may quote a model's or a file's text."""
    print(visible(" ".join(message.splitlines())), file=sys.stderr)


class _Wrapper:
    """An output stream whose `write` a subclass changes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return int(self._stream.write(text))

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Terminal(_Wrapper):
    """Wraps stdout when it is a terminal, and spells out the control characters in all that is written."""

    def write(self, text: str) -> int:
        super().write(visible(text))
        return len(text)


class _WindowsPipe(_Wrapper):
    """Raises BrokenPipeError once the reader has gone, which Windows reports as an invalid argument."""

    def write(self, text: str) -> int:
        with naming_broken_pipes():
            return super().write(text)

    def flush(self) -> None:
        with naming_broken_pipes():
            self._stream.flush()


@contextlib.contextmanager
def naming_broken_pipes() -> Iterator[None]:
    """For a block that only writes to a pipe."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error


class _ClosedStream(io.TextIOBase):
    """Stands for a closed stream, and raises on use. Python has None there, and `print` drops its text in silence."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *arguments: object) -> NoReturn:
        raise InputError(self._message)

    read = readline = write = _refuse
    buffer = property(_refuse)


class _VisibleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    original = sys.stdin, sys.stdout, sys.stderr
    _fill_closed_descriptors()
    _use_utf_8()
    warnings.formatwarning = lambda message, *_, **__: visible(f"genloop: {message}\n")
    if logging.lastResort:
        logging.lastResort.setFormatter(_VisibleFormatter())
    with contextlib.ExitStack() as stack:
        if sys.stdin is None:
            sys.stdin = _ClosedStream(
                "stdin is closed, so there is nothing to read. Pipe the input in, or name a file."
            )
        if sys.stdout is None:
            sys.stdout = _ClosedStream(
                "stdout is closed, so the result has nowhere to go. Send it to a file or a pipe."
            )
        elif sys.stdout.isatty():
            sys.stdout = _Terminal(sys.stdout)
        if sys.stderr is None:  # `print` would use stdout instead
            sys.stderr = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8", errors="replace"))
        if _is_windows_pipe(sys.stdout):
            sys.stdout = _WindowsPipe(sys.stdout)
        if _is_windows_pipe(sys.stderr):
            sys.stderr = _WindowsPipe(sys.stderr)
        try:
            yield
        finally:
            _drop_what_cannot_be_written()
            sys.stdin, sys.stdout, sys.stderr = original


def _is_windows_pipe(stream: Any) -> bool:
    try:
        return os.name == "nt" and stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):  # it has no descriptor
        return False


def _fill_closed_descriptors() -> None:
    """Opens the null device on any of 0, 1 and 2 that is closed.

    Otherwise the next file that is opened gets that number, and with it whatever a native library prints.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def _use_utf_8() -> None:
    """Makes pipes and files UTF-8. On Windows they would have the ANSI code page, and stdout other line ends."""
    for stream, errors in ((sys.stdin, "strict"), (sys.stdout, "strict"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper) and not stream.closed and not stream.isatty():
            with contextlib.suppress(io.UnsupportedOperation):  # the caller has read from it already
                stream.reconfigure(encoding="utf-8", errors=errors)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="replace")
        else:
            sys.stdout.reconfigure(newline="")


def _drop_what_cannot_be_written() -> None:
    """After a closed pipe or a full disk, Python would try again as it exits, and print a traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
