"""The hidden `.run` file: what an output was begun with."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genloop.batch.output_files import beside, in_the_way, is_foreign, permissions, real_path
from genloop.errors import InputError
from genloop.storage.atomic import replacing

FORMAT = 2
_SINCE_FORMAT_2 = ("tokenizer", "template")


@dataclass(frozen=True)
class Begun:
    path: Path
    format: int
    settings: dict[str, Any]
    input: str | None  # the input file's name
    lenient_table: bool  # a batch that was begun in format 1 keeps that format's way to find a table's rows

    def changes(self, settings: dict[str, Any]) -> list[str]:
        unknown = _SINCE_FORMAT_2 if self.format == 1 else ()
        changes = []
        for name in self.settings | settings:
            earlier = _shown(self.settings.get(name))
            now = _shown(settings.get(name))
            if name not in unknown and earlier != now:
                changes.append(f"{name} was {earlier[:80]}, and is {now[:80]}")
        return changes


def _shown(value: Any) -> str:
    """Values are compared as JSON: a template can tell 1 from true, and one order of keys from another."""
    return "not set" if value is None else json.dumps(value)


def read_run_file(output: Path) -> Begun | None:
    path = beside(real_path(output), "run")
    if not os.path.lexists(path):
        path = beside(output, "run")  # format 1 lay beside a link, not beside its target
    if is_foreign(path):
        raise in_the_way(path)
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format"] > FORMAT
        settings = {} if is_newer else dict(content["settings"])
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"The settings that {output} was begun with cannot be read. "
            f"Choose another output, or remove {path} to go on anyway."
        ) from error
    if is_newer:
        raise InputError(
            f"{output} was begun by a newer genloop: {path} has format {content['format']}, and this one reads up to "
            f"{FORMAT}. Upgrade genloop, or choose another output."
        )
    lenient_table = content["format"] == 1 or content.get("lenient_table") is True
    return Begun(path, content["format"], settings, content.get("input"), lenient_table)


def write_run_file(output: Path, settings: dict[str, Any], source: str, lenient_table: bool) -> None:
    path = beside(real_path(output), "run")
    content = {"format": FORMAT, "input": source, "lenient_table": lenient_table, "settings": settings}
    with contextlib.suppress(OSError):  # there is none yet, or the disk has no modes
        path.chmod(permissions(path) & permissions(output))  # a replaced file keeps its mode
    with replacing(path) as partial:
        partial.touch(permissions(output))
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
