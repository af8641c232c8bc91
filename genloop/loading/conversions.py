"""Writes a checkpoint's conversion: into the disk cache, or into a folder that the user names."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from genloop.converter.format import FORMAT_FILE, PIPELINE_FILES, TEXT_FILES, log_kept
from genloop.converter.forms import ConversionTarget, form_for
from genloop.errors import InputError
from genloop.loading.configs import GENAI_CONFIG, ModelConfigs
from genloop.loading.layouts import Export
from genloop.loading.layouts.genai import GENAI
from genloop.loading.layouts.layout import ExportQuery
from genloop.manifest import Manifest
from genloop.storage import atomic, store
from genloop.storage.files import explaining_failures
from genloop.storage.watching import note, watching

# Files whose mere appearance changes a conversion.
_OPTIONAL = ("model.safetensors", "model.safetensors.index.json", *TEXT_FILES, *PIPELINE_FILES)
_MOVING = ".genloop.moving"  # lists the files that are on their way into an existing folder


def converted(checkpoint: Path, query: ExportQuery) -> Manifest:
    """The manifest of the checkpoint's conversion in the disk cache, which is made on first use."""
    form = form_for(query.precision, query.device)
    checkpoint = checkpoint.resolve()  # a link may be pointed elsewhere, and the key must name what is read

    def build(folder: Path) -> list[Path]:
        _write(checkpoint, folder, form)
        return []

    lease = store.leased("converted", [form, store.code_digest("converter", "graph")], build, checkpoint)
    log_kept(lease.path)
    manifest = Export(GENAI, ".", {}).read(ModelConfigs(lease.path))
    return dataclasses.replace(manifest, lease=lease)


def _write(checkpoint: Path, folder: Path, form: ConversionTarget) -> None:
    from genloop.converter.folder import write_folder

    for name in _OPTIONAL:
        note(checkpoint / name)
    write_folder(checkpoint, folder, form)


def require_free(target: Path) -> None:
    """Raises unless `target` is absent or empty. What a killed conversion left there does not count."""
    folder = Path(os.path.realpath(target))
    if not os.path.exists(folder):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return
    with explaining_failures(folder, "choose another output"):
        ours = {folder / _MOVING, *atomic.scratch_paths(folder / FORMAT_FILE), *_half_moved(folder)}
        if not folder.is_dir() or not set(folder.iterdir()) <= ours:
            raise InputError(
                f"{target} already exists and is not an empty folder. Remove it, or choose another output."
            )


def write_conversion(checkpoint: Path, target: Path, form: ConversionTarget) -> None:
    """An existing folder is filled, not replaced: it may be the working folder, or a mount."""
    target = Path(os.path.realpath(target))
    with contextlib.ExitStack() as stack:
        with explaining_failures(target.parent, "choose another output"):
            in_place = target.is_dir()
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(atomic.writing(target / FORMAT_FILE if in_place else target))
            folder = scratch / "model"
            folder.mkdir()
        with explaining_failures(target if in_place else folder.parent, "choose another output"):
            with watching() as sources:
                _write(checkpoint, folder, form)
            weights = [Path(path) for path, found in sources.items() if found and path.endswith(".safetensors")]
            for path in folder.iterdir():
                atomic.sync(path)
                _as_private_as(weights, path)
            _as_private_as([checkpoint], folder)
            require_free(target)  # again: a conversion takes a while
            if in_place:
                _move_files(folder, target)
            else:
                atomic.move(folder, target)
    log_kept(target)


def _as_private_as(sources: list[Path], path: Path) -> None:
    """Removes from `path` each permission that a source denies to its group or to others."""
    mode = path.stat().st_mode & 0o7777
    for source in sources:
        mode &= source.stat().st_mode | 0o7700
    with contextlib.suppress(OSError):  # a disk without modes
        path.chmod(mode)


def _move_files(source: Path, target: Path) -> None:
    """genloop.json moves first and genai_config.json last, because a folder with only the first refuses to load."""
    for path in sorted(_half_moved(target), key=lambda path: path.name == FORMAT_FILE):
        path.unlink()
    names = [path.name for path in source.iterdir()]
    names.sort(key=lambda name: (name != FORMAT_FILE, name == GENAI_CONFIG))
    (target / _MOVING).write_text(json.dumps(names), encoding="ascii")
    for name in names:
        atomic.move(source / name, target / name)
    (target / _MOVING).unlink()


def _half_moved(folder: Path) -> list[Path]:
    """The files that a killed conversion had moved into `folder`, unless they are all there."""
    try:
        names = set(json.loads((folder / _MOVING).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    found = [path for path in folder.iterdir() if path.name in names]
    return found if len(found) < len(names) else []
