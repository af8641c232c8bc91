"""Compares a build of the kernels that has never run on hardware with stock operators, before any model uses it.

The trials run on small made-up models, so their cost does not depend on the user's. The verdict is kept in the disk
cache. A build that fails gives way to the next one, or to stock operators.
"""

import contextvars
import functools
import logging
import tempfile
from pathlib import Path

import onnxruntime as ort

from genloop.runtime.library import Library, reject, untried_library
from genloop.storage import roots, store
from genloop.storage.files import read_json, write_json


def check_kernels() -> None:
    """Afterwards, `choose_library` gives only a build that has run on hardware or has passed."""
    while (library := untried_library()) and (fault := _remembered_fault(library)):
        reject(library, fault)
        logging.getLogger("genloop").warning("%s Doing without them, which is slower.", fault)


@functools.cache
def _remembered_fault(library: Library) -> str | None:
    def build(folder: Path) -> list[Path]:
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            # In a context of their own, so that their files do not count as the entry's sources.
            fault = contextvars.Context().run(_fault, library, Path(scratch))
        write_json(folder / "result.json", {"fault": fault})
        return []

    entry = store.cached("checks", [library.path.name, ort.__version__, store.code_digest("kernel_check")], build)
    fault = read_json(entry / "result.json")["fault"]
    if fault is None:
        return None
    return (
        f"The {library.instruction_set} kernels compute wrongly on this processor ({fault}). "
        f"To have them checked again, delete {entry}."
    )


def _fault(library: Library, scratch: Path) -> str | None:
    from genloop.kernel_check.decoder import decoder_fault
    from genloop.kernel_check.operators import operator_fault

    with roots.using(scratch / "cache"):
        return operator_fault(library, scratch / "operators") or decoder_fault(scratch / "decoder")
