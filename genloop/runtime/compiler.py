"""Compiles kernels/cpu into one library for each instruction set.

The wheel's build hook loads this file by its path, so it imports nothing from genloop.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]  # Haswell lacks PREFETCHW, but runs it as a no-op
_DOT_PRODUCT = "-march=armv8.2-a+dotprod"
_ZIG_FLAGS = {_DOT_PRODUCT: "-mcpu=generic+v8_2a+dotprod"}  # where it differs from other compilers
FLAGS = {
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    "avxvnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
    "neon": [_DOT_PRODUCT],
    "portable": ["-DPORTABLE_LANES=16", "-Wno-psabi"],  # for tests only
}
BUILDS = {"x86_64": ("avx512", "avxvnni", "avx2"), "aarch64": ("neon",)}  # for each architecture, fastest first
_COMMON = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-shared", "-fPIC", "-s"]
GLIBC = "2.17"  # the oldest that a library built by ziglang runs on
MACOS = "11.0"  # likewise
_ZIG_SYSTEMS = {"linux": f"linux-gnu.{GLIBC}", "darwin": f"macos.{MACOS}", "win32": "windows-gnu"}


class CompileError(Exception):
    pass


def architecture() -> str:
    """This process's. Windows on Arm also runs a Python for x86-64, to which `platform` names the processor's."""
    name = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def builds() -> tuple[str, ...]:
    """The instruction sets that an installation for this process has."""
    return BUILDS.get(architecture(), ())


def library_name(sources: Path, instruction_set: str) -> str:
    """Includes a digest of the sources, so that a library built from other ones is never loaded."""
    content = b"".join(path.read_bytes() for path in sorted(sources.glob("*.[ch]")))
    digest = hashlib.sha256(content + repr([_COMMON, FLAGS]).encode()).hexdigest()[:12]
    return f"genloop_{instruction_set}_{digest}{'.dll' if sys.platform == 'win32' else '.so'}"


def cross_compiler(for_architecture: str, system: str) -> list[str]:
    """ziglang, for a system as `sys.platform` names it."""
    return [sys.executable, "-m", "ziglang", "cc", "-target", f"{for_architecture}-{_ZIG_SYSTEMS[system]}"]


def find_compiler() -> list[str]:
    """ziglang if it is installed, since the kernels are tuned with it; otherwise the system's compiler."""
    if importlib.util.find_spec("ziglang"):
        if builds() and (sys.platform in ("darwin", "win32") or platform.libc_ver()[0] == "glibc"):
            return cross_compiler(architecture(), sys.platform)
        return [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    # gcc for Windows spills AVX registers to a stack that it has not aligned for them, so its library would crash.
    for name in ("clang",) if sys.platform == "win32" else ("clang", "cc", "gcc"):
        if found := shutil.which(name):
            return [found]
    raise CompileError("there is no C compiler (`python -m pip install ziglang` brings one)")


def flags_for(instruction_set: str, command: list[str]) -> list[str]:
    spellings = _ZIG_FLAGS if "ziglang" in command or Path(command[0]).stem == "zig" else {}
    return [*_COMMON, *(spellings.get(flag, flag) for flag in FLAGS[instruction_set])]


def compile_library(sources: Path, instruction_set: str, folder: Path, command: list[str] | None = None) -> Path:
    """`command` is a compiler with flags of its own, such as a sanitizer's."""
    library = folder / library_name(sources, instruction_set)
    files = map(str, sorted(sources.glob("*.c")))
    command = command or find_compiler()
    line = [*command, *flags_for(instruction_set, command), *files, "-lm", "-o", str(library)]
    try:
        result = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise CompileError(f"{line[0]} does not start: {error.strerror}") from error
    if result.returncode:
        raise CompileError(f"the compiler failed: {result.stderr.strip()[:2000]}")
    return library
