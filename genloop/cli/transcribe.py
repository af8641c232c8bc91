"""`genloop transcribe`: writes the speech in a recording as text, subtitles or JSON."""

import argparse
import codecs
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from genloop.cli.generating import load_model
from genloop.errors import InputError, ModelError
from genloop.progress import is_visible
from genloop.speech.audio import Audio
from genloop.speech.transcript import FORMATS, OnProgress, without_controls
from genloop.storage.atomic import replacing
from genloop.storage.files import read_json

_HEAD_BYTES = 1 << 16
_VOCABULARIES = ("tokens.txt", "vocab.txt", "merges.txt")


def execute(args: argparse.Namespace) -> None:
    target = None if args.output in (None, "-", "/dev/stdout") else Path(args.output)
    extension = target.suffix.lower().removeprefix(".") if target else ""
    kind = args.format or (extension if extension in FORMATS else "text")
    if not args.format and extension not in ("", "txt", *FORMATS):
        print(f"[.{extension} names no format, so this is plain text; see --format]", file=sys.stderr)
    if args.audio == "-" and sys.stdin is None:
        raise InputError("stdin is closed, so there is no audio to read. Pipe it in, or name a file.")
    source: Any = sys.stdin.buffer if args.audio == "-" else args.audio
    if args.audio != "-" and not _is_stream(Path(source)):
        with Audio(source) as audio:
            audio.read(0, 1)  # so that a wrong file is reported before a model is downloaded
    if target and target.is_file():
        _require_replaceable(target, args)
    options: dict[str, Any] = {"language": args.language, "task": args.task, "timestamps": kind != "text"}
    if args.prompt is not None:
        options["prompt"] = args.prompt
    if args.beams is not None:
        options["beams"] = args.beams
    with _writing(target) as content:
        model = load_model(args)
        with _bar() as progress:
            transcript = model.transcribe(source, progress=progress, **options)
        content.append(transcript.format(kind))
    if not transcript.text:
        print(f"[no speech in {transcript.duration:.1f} s of audio]", file=sys.stderr)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _may_be_a_models_file(path: Path) -> bool:
    """A model's files that are text: its vocabularies, its templates, and any JSON but a transcript."""
    if path.suffix == ".json":
        with contextlib.suppress(ModelError):
            return "segments" not in read_json(path)
    return path.suffix in (".json", ".jinja") or path.name in _VOCABULARIES


def _require_replaceable(target: Path, args: argparse.Namespace) -> None:
    """A transcript takes the place only of text: never of a recording, or of a part of the model."""
    if args.audio != "-" and target.samefile(args.audio):
        raise InputError(f"The output {target} is the audio. Choose another name.")
    if Path(args.model).exists() and _may_be_a_models_file(target):
        model = Path(args.model).resolve()
        folder = model if model.is_dir() else model.parent
        if target.parent.resolve().is_relative_to(folder):
            raise InputError(f"The output {target} is a part of the model. Choose another name.")
    with target.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_utf_16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if "\0" in head.decode("utf-16" if is_utf_16 else "utf-8", "replace"):
        raise InputError(
            f"The output {target} exists and is not text: it may be a recording. Choose another name, or remove it."
        )


@contextlib.contextmanager
def _writing(target: Path | None) -> Iterator[list[str]]:
    """Writes what the block puts in the list. A file appears whole or not at all, and is known to be writable first."""
    content: list[str] = []
    if target is None:
        yield content
        _write(sys.stdout, content)
        return
    with contextlib.ExitStack() as stack:
        try:
            path = target if _is_stream(target) else stack.enter_context(replacing(target))
            file = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}. Choose another output.") from error
        yield content
        _write(file, content)


def _write(file: TextIO, content: list[str]) -> None:
    for text in content:
        file.write(without_controls(text) if file.isatty() else text)


@contextlib.contextmanager
def _bar() -> Iterator[OnProgress | None]:
    if not is_visible():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Transcribing", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
