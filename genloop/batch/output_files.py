"""Which files a batch may write: its output, and the hidden files beside it."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from genloop.errors import InputError

_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather", ".gz", ".zst", ".zip")


def real_path(path: Path) -> Path:
    """Every link to an output leads to the same hidden files."""
    return Path(os.path.realpath(path))


def beside(output: Path, kind: str) -> Path:
    return output.with_name(f".{output.name}.{kind}")


def check_output(path: Path) -> bool:
    """Raises unless answers may go to `path`. Returns whether it holds some already."""
    head = b""
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a JSONL file, so that a run can resume.")
        with path.open("rb") as file:
            head = file.read(64)
    is_ours = head.removeprefix(b"\xef\xbb\xbf").startswith(b"{")
    if not is_ours and (str(path) == "-" or path.suffix.lower() in _OTHER_FORMATS):
        raise InputError(f"The output is a JSONL file, so it cannot be {path}. Name one such as answers.jsonl.")
    if head and not is_ours:
        raise not_an_answer(path, 1)
    if path.exists() and path.stat().st_nlink > 1:  # another name would have a lock and settings of its own
        raise InputError(
            f"{path} has a second name (a hard link), under which another run could write it. "
            "Remove that name, or choose another output."
        )
    return bool(head)


def not_an_answer(path: Path, line: int) -> InputError:
    return InputError(
        f"Line {line} of {path} is not the answer to this input's row. Choose another output, or remove that file."
    )


def is_foreign(hidden: Path) -> bool:
    """Whether something other than a plain file has a hidden file's name."""
    return hidden.is_symlink() or (hidden.exists() and not hidden.is_file())


def in_the_way(hidden: Path) -> InputError:
    return InputError(f"A batch needs the name {hidden}, and another file has it. Move it, or choose another output.")


def permissions(output: Path) -> int:
    """For the hidden files, which hold a system message or answers, and so are as private as the output."""
    return stat.S_IMODE(output.stat().st_mode) & 0o666


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    path = beside(output, "lock")
    with contextlib.suppress(FileNotFoundError):
        if is_foreign(path) or path.stat().st_size:  # locking would empty it
            raise in_the_way(path)
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise InputError(f"Cannot write beside {output}: {error.strerror}. Choose another output.") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
