"""Runs tests on an Arm Python under qemu, which is set up outside the checkout. Needs Linux on x86-64 and micromamba.

python3 scripts/arm.py [pytest's options]            the selection that CI runs
python3 scripts/arm.py --all [pytest's arguments]    the whole suite, or the tests that are named
python3 scripts/arm.py --real                        compares a real model's logits with those on this processor
python3 scripts/arm.py --python [Python's arguments] that Python itself

QEMU_CPU chooses the processor. The default has sdot and nothing newer, and cortex-a72 lacks it.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from environments import OUTSIDE, ROOT, alone_with, ensure, product

HOME = OUTSIDE / "arm"
VERSION = "3.11"
PYTHON = HOME / "python/bin" / f"python{VERSION}"
QEMU = HOME / "qemu/bin/qemu-execve-aarch64"  # it also emulates child processes. Debian's 7.2 crashes in onnxruntime
GLIBC = "2.34"
TEST_PACKAGES = ["pytest", "pytest-xdist", "hypothesis", "pydantic"]
REAL_MODEL = "tests.arm.real_model"
SELECTION = [
    "tests/arm",
    *(f"tests/kernels/test_{name}.py" for name in ("matmul", "attention", "unmasked", "folds", "operator")),
    "-k",
    "not portable",
]
BUILD_KERNELS = """
import shutil, sys
from pathlib import Path
from genloop.runtime import compiler, library

folder, installed = map(Path, sys.argv[1:])
built = folder / compiler.library_name(library.SOURCES, "neon")
if not built.exists():
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    compiler.compile_library(library.SOURCES, "neon", folder, compiler.cross_compiler("aarch64", "linux"))
installed.mkdir(exist_ok=True)
if not (installed / built.name).exists():
    shutil.copy(built, installed)
"""


def run(*command: str | Path) -> None:
    if subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def install() -> None:
    """qemu with Arm's C library, Python, and the Arm wheels of what genloop and its tests need."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [*project["dependencies"], *TEST_PACKAGES]
    done = HOME / f"complete-{hashlib.sha256(repr([requirements, VERSION, GLIBC]).encode()).hexdigest()[:12]}"
    if done.exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("Installing qemu and an Arm Python needs micromamba on the PATH.")
    print(f"Setting up {HOME} ...", file=sys.stderr)
    shutil.rmtree(HOME, ignore_errors=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]
    run(*create, QEMU.parents[1], QEMU.name, f"sysroot_linux-aarch64={GLIBC}")
    run(*create, PYTHON.parents[1], "--platform", "linux-aarch64", f"python={VERSION}", "libstdcxx")
    tools = ensure(HOME / "tools", [["uv"]])  # pip would read the requirements' markers for this processor
    library = PYTHON.parents[1] / "lib" / PYTHON.name
    target = ["--python-platform", f"aarch64-manylinux_{GLIBC.replace('.', '_')}", "--python-version", VERSION]
    options = [
        "--quiet",
        "--no-cache",
        "--compile-bytecode",
        "--only-binary",
        ":all:",
        "--target",
        library / "site-packages",
    ]
    run(tools, "-m", "uv", "pip", "install", *options, *target, *requirements)
    done.touch()


def python(*arguments: str | Path) -> int:
    environment = os.environ | {
        "QEMU_LD_PREFIX": str(QEMU.parents[1] / "aarch64-conda-linux-gnu/sysroot"),
        "QEMU_EXECVE": str(QEMU),
        "QEMU_SET_ENV": f"LD_LIBRARY_PATH={PYTHON.parents[1] / 'lib'}",
        "PYTHONPATH": str(ROOT),
    }
    environment.setdefault("QEMU_CPU", "neoverse-n1")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling is slow in emulation
    return subprocess.call([QEMU, PYTHON, *arguments], cwd=ROOT, env=environment)


def main(arguments: list[str]) -> int:
    host = product("[dev]")
    with alone_with(HOME):
        install()
        run(host, "-c", BUILD_KERNELS, HOME / "kernels", ROOT / "genloop/_kernels")  # where an installation has them
    if arguments[:1] == ["--python"]:
        return python(*arguments[1:])
    with tempfile.TemporaryDirectory() as scratch:
        if arguments == ["--real"]:
            run(host, "-m", REAL_MODEL, "record", scratch)
            return python("-m", REAL_MODEL, "compare", scratch)
        return python("-m", "pytest", *(arguments[1:] if arguments[:1] == ["--all"] else [*SELECTION, *arguments]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
