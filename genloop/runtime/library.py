"""Finds, or builds, the kernel library for this processor."""

import ctypes
import functools
import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from genloop.errors import DeviceError, GenloopError
from genloop.runtime import compiler
from genloop.storage import store
from genloop.storage.files import kernel_sources

_BUILT = Path(__file__).parents[1] / "_kernels"  # filled when the package is installed
SOURCES = kernel_sources("cpu")

_AVX2 = ("AVX2", "FMA3", "F16C")
_NEEDS = {
    "avx512": (*_AVX2, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
    "avx2": _AVX2,
    "portable": (),
}


@dataclass(frozen=True)
class Library:
    path: Path
    instruction_set: str
    lanes: int  # floats in a vector, which the weights are packed for


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    from numpy._core._multiarray_umath import __cpu_features__ as features  # type: ignore[import-not-found]

    return [name for name, needs in _NEEDS.items() if all(map(features.get, needs))]


def choose_library(kernels: str) -> Library | None:
    """The library for `load`'s `kernels` option, or None for stock operators."""
    if kernels == "stock":
        return None
    usable = instruction_sets()
    forced = os.environ.get("GENLOOP_ISA", "").lower()
    if forced and forced not in usable:
        raise DeviceError(f"GENLOOP_ISA is {forced!r}, but this processor runs only: {', '.join(usable)}. Unset it.")
    if not forced and usable[0] == "portable":
        if kernels == "native":
            raise DeviceError("The native kernels need an x86-64 processor with AVX2. Use kernels='stock'.")
        logging.getLogger("genloop").info("Using stock operators: the native kernels need AVX2.")
        return None
    library = _open(forced or usable[0])
    if isinstance(library, Library):
        return library
    if kernels == "native":
        raise DeviceError(f"The native kernels cannot be loaded: {library}. Reinstall genloop, or use kernels='stock'.")
    _warn_once(library)
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"Using the slower stock operators, since the native kernels cannot be loaded: {reason}.", stacklevel=7
    )


@functools.cache
def _open(instruction_set: str) -> Library | str:
    """The library, or why there is none."""

    def build(folder: Path) -> list[Path]:
        compiler.compile_library(SOURCES, instruction_set, folder)
        return []

    try:
        name = compiler.library_name(SOURCES, instruction_set)
        path = _BUILT / name
        if not path.exists():
            path = store.cached("kernels", name, build) / name
        return Library(path, instruction_set, ctypes.CDLL(str(path)).genloop_lanes())
    except (OSError, AttributeError, compiler.CompileError, GenloopError) as error:
        return str(error).rstrip(".")
