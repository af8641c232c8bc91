"""`genloop transcribe`"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from genloop.atomic import replacing
from genloop.cli.generating import load_model
from genloop.errors import InputError
from genloop.progress import is_visible
from genloop.speech.audio import Audio
from genloop.speech.transcript import FORMATS, OnProgress


def execute(args: argparse.Namespace) -> None:
    target = None if args.output in (None, "-") else Path(args.output)
    extension = target.suffix.lower().removeprefix(".") if target else ""
    kind = args.format or (extension if extension in FORMATS else "text")
    if not args.format and extension not in ("", "txt", *FORMATS):
        print(f"[.{extension} names no format, so this is plain text; see --format]", file=sys.stderr)
    source: Any = sys.stdin.buffer if args.audio == "-" else args.audio
    if args.audio != "-" and not Path(source).is_fifo() and not Path(source).is_char_device():
        with Audio(source) as audio:
            audio.read(0, 1)  # so that a wrong file is reported before a model is downloaded
        if target and target.exists() and target.samefile(source):
            raise InputError(f"The output {target} is the audio. Choose another name.")
    options: dict[str, Any] = {
        name: value for name in ("prompt", "beams") if (value := getattr(args, name)) is not None
    }
    options |= {"language": args.language, "task": args.task, "timestamps": kind != "text"}
    with _writing(target) as content:
        model = load_model(args)
        with _bar() as progress:
            transcript = model.transcribe(source, progress=progress, **options)
        content.append(transcript.format(kind))
    if not transcript.text:
        print(f"[no speech in {transcript.duration:.1f} s of audio]", file=sys.stderr)


@contextlib.contextmanager
def _writing(target: Path | None) -> Iterator[list[str]]:
    """Writes what the block puts in the list. A file appears whole or not at all, and is known to be writable first."""
    content: list[str] = []
    if target is None:
        yield content
        sys.stdout.writelines(content)
        return
    is_special = target.exists() and not target.is_file()  # a pipe or a device must not be replaced
    with contextlib.ExitStack() as stack:
        try:
            path = target if is_special else stack.enter_context(replacing(target))
            file = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}. Choose another output.") from error
        yield content
        file.writelines(content)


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
