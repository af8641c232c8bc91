"""Writes a checkpoint's conversion: into the disk cache, or into a folder that the user names."""

import dataclasses
import os
from pathlib import Path

from genloop import store
from genloop.atomic import building, is_empty_folder
from genloop.converter.format import FORMAT_FILE, PIPELINE_FILES, TEXT_FILES, log_kept
from genloop.converter.forms import Form, form_for
from genloop.errors import InputError
from genloop.loading.layouts import genai
from genloop.loading.layouts.wanted import Wanted
from genloop.loading.manifest import Manifest


def converted(checkpoint: Path, wanted: Wanted) -> Manifest:
    form = form_for(wanted.precision, wanted.device)

    def build(folder: Path) -> list[Path]:
        from genloop.converter.folder import write_folder

        write_folder(checkpoint, folder, form)
        settings = ("model.safetensors.index.json", *TEXT_FILES, *PIPELINE_FILES)
        return [*checkpoint.glob("*.safetensors"), *(checkpoint / name for name in settings)]

    lease = store.leased("converted", [checkpoint.resolve(), form, store.code_digest("converter")], build)
    log_kept(lease.path)
    return dataclasses.replace(genai.read(lease.path, {}), lease=lease)


def require_free(target: Path) -> None:
    if os.path.exists(target) and not is_empty_folder(target.resolve()):  # noqa: PTH110
        raise InputError(f"{target} already exists and is not an empty folder. Remove it, or choose another output.")


def write_conversion(checkpoint: Path, target: Path, form: Form) -> None:
    from genloop.converter.folder import write_folder

    with building(target.resolve(), FORMAT_FILE, genai.CONFIG) as folder:  # with only the first, nothing loads
        write_folder(checkpoint, folder, form)
    log_kept(target)
