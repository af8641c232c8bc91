"""Finds, or builds, the kernel library for this processor."""

import ctypes
import functools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from genloop.errors import DeviceError, GenloopError
from genloop.runtime import compiler
from genloop.storage import store
from genloop.storage.files import kernel_sources

_BUILT = Path(__file__).parents[1] / "_kernels"  # filled when the package is installed
SOURCES = kernel_sources("cpu")

_AVX2 = ("AVX2", "FMA3", "F16C")
_NEEDS = {  # by NumPy's names
    "avx512": (*_AVX2, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
    "avxvnni": _AVX2,
    "avx2": _AVX2,
    "neon": ("ASIMDDP",),
}
_UNTRIED = ("avxvnni", "neon")  # builds that have run only in emulation
_WINDOWS_DOT_PRODUCT = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
_faults: dict[str, str] = {}  # of the builds that compute wrongly on this processor


@dataclass(frozen=True)
class Library:
    path: Path
    instruction_set: str
    lanes: int  # floats in a vector, which the weights are packed for


def processor_features() -> set[str]:
    """By NumPy's names. On Arm, it asks only Linux."""
    from numpy._core._multiarray_umath import __cpu_features__ as known  # type: ignore[import-not-found]

    features = {name for name, is_there in known.items() if is_there}
    if compiler.architecture() == "aarch64":
        if sys.platform == "darwin":  # every Mac on Arm has it
            features.add("ASIMDDP")
        if sys.platform == "win32" and ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_DOT_PRODUCT):
            features.add("ASIMDDP")
    return features


def _runs(instruction_set: str) -> bool:
    if instruction_set not in compiler.builds():
        return instruction_set == "portable"
    return processor_features().issuperset(_NEEDS[instruction_set]) and (instruction_set != "avxvnni" or _has_vnni())


def _has_vnni() -> bool:
    """NumPy does not know AVX-VNNI, so the AVX2 build asks the processor."""
    avx2 = _open("avx2")
    return isinstance(avx2, Library) and bool(ctypes.CDLL(str(avx2.path)).genloop_has_avx_vnni())


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return [*filter(_runs, compiler.builds()), "portable"]


def _candidates() -> Iterator[str]:
    """The builds that may be used, best first."""
    forced = os.environ.get("GENLOOP_ISA", "").lower()
    if forced and not _runs(forced):
        usable = ", ".join(instruction_sets())
        raise DeviceError(f"GENLOOP_ISA is {forced!r}, but this processor runs only: {usable}. Unset it.")
    return (name for name in ([forced] if forced else compiler.builds()) if name not in _faults and _runs(name))


def untried_library() -> Library | None:
    """The library that would be chosen, if that build has never run on hardware."""
    best = next(_candidates(), "")
    library = _open(best) if best in _UNTRIED else None
    return library if isinstance(library, Library) else None


def reject(library: Library, fault: str) -> None:
    """From now on, this process does without it."""
    _faults[library.instruction_set] = fault


def choose_library(kernels: str) -> Library | None:
    """The library for `load`'s `kernels` option, or None for stock operators."""
    if kernels == "stock":
        return None
    best = next(_candidates(), None)
    if best is None:
        reason = " ".join(_faults.values()) or "The native kernels need x86-64 with AVX2, or 64-bit Arm with sdot."
        if kernels == "native":
            raise DeviceError(f"{reason} Use kernels='stock'.")
        logging.getLogger("genloop").info("%s Using stock operators.", reason)
        return None
    library = _open(best)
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
