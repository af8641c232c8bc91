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
from pathlib import Path

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]  # Haswell lacks PREFETCHW, but runs it as a no-op
FLAGS = {
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    "avx2": _AVX2,
    "portable": ["-DPORTABLE_LANES=16", "-Wno-psabi"],  # for tests only
}
_COMMON = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-shared", "-fPIC", "-s"]
GLIBC = "2.17"  # the oldest that a library built by ziglang runs on


class CompileError(Exception):
    pass


def is_x86_64() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def library_name(sources: Path, instruction_set: str) -> str:
    """Includes a digest of the sources, so that a library built from other ones is never loaded."""
    content = b"".join(path.read_bytes() for path in sorted(sources.glob("*.[ch]")))
    digest = hashlib.sha256(content + repr([_COMMON, FLAGS]).encode()).hexdigest()[:12]
    return f"genloop_{instruction_set}_{digest}{'.dll' if sys.platform == 'win32' else '.so'}"


def find_compiler() -> list[str]:
    """ziglang if it is installed, since the kernels are tuned with it; otherwise the system's compiler."""
    if importlib.util.find_spec("ziglang"):
        zig = [sys.executable, "-m", "ziglang", "cc"]
        if platform.libc_ver()[0] == "glibc" and is_x86_64():
            return [*zig, "-target", f"x86_64-linux-gnu.{GLIBC}"]
        return [*zig, "-mcpu=baseline"]
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    for name in ("clang", "cc", "gcc"):
        if found := shutil.which(name):
            return [found]
    raise CompileError("there is no C compiler (`python -m pip install ziglang` brings one)")


def compile_library(sources: Path, instruction_set: str, folder: Path, command: list[str] | None = None) -> Path:
    """`command` is a compiler with flags of its own, such as a sanitizer's."""
    library = folder / library_name(sources, instruction_set)
    files = map(str, sorted(sources.glob("*.c")))
    line = [*(command or find_compiler()), *_COMMON, *FLAGS[instruction_set], *files, "-lm", "-o", str(library)]
    try:
        result = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise CompileError(f"{line[0]} does not start: {error.strerror}") from error
    if result.returncode:
        raise CompileError(f"the compiler failed: {result.stderr.strip()[:2000]}")
    return library
