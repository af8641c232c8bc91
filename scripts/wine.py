"""Runs tests on a Windows Python under Wine, which is set up outside the checkout. Needs Linux, Wine and micromamba.

python3 scripts/wine.py [pytest's options]            the selection that CI runs
python3 scripts/wine.py --all [pytest's arguments]    the whole suite, or the tests that are named
python3 scripts/wine.py --python [Python's arguments] that Python itself
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environments import OUTSIDE, ROOT, alone_with, ensure, product

HOME = OUTSIDE / "wine"
PREFIX = HOME / "prefix"
PYTHON = HOME / "python/python.exe"
PACKAGES = PYTHON.parent / "Lib/site-packages"
VERSION = "3.11"  # from 3.12 on, the platform module queries WMI, which Wine 8 does not survive
TEST_PACKAGES = ["pytest", "pytest-benchmark", "pytest-xdist", "hypothesis", "pydantic", "soundfile"]
LONGEST_TIMEOUT = 2**31 // 1000  # seconds; a socket on Windows refuses more
# These come with that Python. Wine's own lack a function that NumPy calls, and crash on onnxruntime's mutexes.
MICROSOFTS = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,concrt140"
DISABLED = "mscoree,mshtml,winedbg.exe,winemenubuilder.exe"  # they would open dialogs or a debugger, or add menus
FIRST_COMMAND = "tests.support.first_command"  # Linux runs it first, for tests/windows/test_first_command.py
SELECTION = [
    "tests/windows",
    "tests/test_state_machine.py::test_fp32",
    "tests/test_state_machine.py::test_quantized_models_give_the_same_bits",
    "tests/kernels/test_models.py",
    "tests/converter/test_convert.py",
    "tests/core/test_saving.py",
    "tests/storage",
    "tests/cli",
]

# Rust's standard library takes its random numbers from bcryptprimitives.dll, which came with Wine 9.
RANDOM_NUMBERS = """
unsigned char SystemFunction036(void *bytes, unsigned long count); /* RtlGenRandom */
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
"""
# Run at each start of Python, where Wine 8 departs from Windows.
CORRECTIONS = r"""
import ntpath, os

def symlink(*arguments, **options):
    "Wine claims to have made the link. Windows refuses, outside developer mode, and libraries expect that."
    raise OSError(None, "A required privilege is not held by the client", None, 1314)

def final_path(path, real=ntpath._getfinalpathname):
    "Wine cannot return one of more than 260 characters. With no links, it is the absolute path."
    try:
        return real(path)
    except OSError as error:
        if error.winerror != 234:  # ERROR_MORE_DATA
            raise
        return "\\\\?\\" + ntpath.abspath(path).removeprefix("\\\\?\\")

os.symlink, ntpath._getfinalpathname = symlink, final_path
"""
BUILD_KERNELS = """
import sys
from pathlib import Path
from genloop.runtime import compiler, library

folder = Path(sys.argv[1])
for name in library.instruction_sets():
    dll = folder / Path(compiler.library_name(library.SOURCES, name)).with_suffix(".dll")
    if not dll.exists():
        compiler.compile_library(library.SOURCES, name, folder, sys.argv[2:]).rename(dll)
    print(dll)
"""


def run(*command: str | Path) -> str:
    """A step of the setup, whose output is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as output:  # no pipe: Wine's server would hold it open
        status = subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        if status:
            sys.exit(f"{output.read()}\nSetting up {HOME} failed in: {' '.join(map(str, command))}")
        return output.read()


def on_windows(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def cross_compiler(linux: Path) -> list[str]:
    """ziglang's own Windows build does not run under Wine."""
    return [str(linux), "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]


def make_prefix(linux: Path) -> None:
    """Windows's own folders and registry."""
    added = PREFIX / "drive_c/windows/system32/bcryptprimitives.dll"
    done = PREFIX / "complete"
    if done.exists():
        return
    print(f"Setting up {PREFIX} ...", file=sys.stderr)
    run("wine", "wineboot", "--init")
    run("wine", "winecfg", "-v", "win10")
    if not added.exists():
        with tempfile.TemporaryDirectory() as scratch:
            source, built = Path(scratch, "random.c"), Path(scratch, added.name)
            source.write_text(RANDOM_NUMBERS, encoding="utf-8")
            flags = [
                "-shared",
                "-O3",
                "-s",
                "-fPIC",
            ]  # as for the kernels, or zig would build another C library
            run(*cross_compiler(linux), *flags, source, "-ladvapi32", "-o", built)
            shutil.copy(built, added)
    done.touch()


def install_python() -> None:
    """Python, and the Windows wheels of what genloop and its tests need."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [*project["dependencies"], *TEST_PACKAGES]
    done = PYTHON.with_name(f"complete-{hashlib.sha256(repr([requirements, CORRECTIONS]).encode()).hexdigest()[:12]}")
    if done.exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("Installing a Windows Python needs micromamba on the PATH.")
    print(f"Setting up {PYTHON.parent} ...", file=sys.stderr)
    shutil.rmtree(PYTHON.parent, ignore_errors=True)
    source = ["--override-channels", "--channel", "conda-forge", "--platform", "win-64"]
    run("micromamba", "create", "--quiet", "--yes", "--prefix", PYTHON.parent, *source, f"python={VERSION}")
    for name in ("lib", "bin"):  # micromamba lays pip out as for Linux, and Windows would take lib for Lib
        shutil.rmtree(PYTHON.with_name(name), ignore_errors=True)
    tools = ensure(HOME / "tools", [["uv"]])  # pip would read the requirements' markers for Linux
    target = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", VERSION, "--target", PACKAGES]
    run(tools, "-m", "uv", "pip", "install", "--no-cache", "--only-binary", ":all:", *target, *requirements)
    (PACKAGES / "sitecustomize.py").write_text(CORRECTIONS, encoding="utf-8")
    done.touch()


def build_kernels(linux: Path) -> None:
    """Puts a DLL for each instruction set of this processor where an installation would."""
    folder, installed = HOME / "kernels", ROOT / "genloop/_kernels"
    folder.mkdir(exist_ok=True)
    installed.mkdir(exist_ok=True)
    for line in run(linux, "-c", BUILD_KERNELS, folder, *cross_compiler(linux)).splitlines():
        if line.endswith(".dll") and not (installed / Path(line).name).exists():
            shutil.copy(line, installed)


def python(*arguments: str) -> int:
    """Runs the Windows Python between pipes, since it cannot start on some kinds of Linux's descriptors."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A server that starts now keeps its first client's descriptors, so that client is not ours.
    run("wine", "cmd", "/c", "exit")
    environment = os.environ | {"PYTHONPATH": on_windows(ROOT)}
    with subprocess.Popen(["wine", PYTHON, *arguments], cwd=ROOT, env=environment, bufsize=0, **pipes) as process:
        process.stdin.close()
        while block := process.stdout.read(4096):
            sys.stdout.buffer.write(block)
            sys.stdout.flush()
    return process.returncode


def main(arguments: list[str]) -> int:
    if not shutil.which("wine"):
        sys.exit("This needs Wine. On Debian: sudo apt-get install --no-install-recommends wine wine64")
    linux = product("[dev]")
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "PYTHONIOENCODING", "DISPLAY"):
        os.environ.pop(name, None)
    for name in {"HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"} & set(os.environ):
        os.environ[name] = str(min(int(os.environ[name]), LONGEST_TIMEOUT))
    os.environ.setdefault("WINEDEBUG", "-all")
    os.environ["WINEPREFIX"] = str(PREFIX)
    os.environ["LC_ALL"] = "C.UTF-8"  # Wine then reads file names as UTF-8, and its code page is 1252
    os.environ["WINEDLLOVERRIDES"] = f"{MICROSOFTS}=native,builtin;{DISABLED}="
    with alone_with(HOME):
        HOME.mkdir(exist_ok=True)
        with ThreadPoolExecutor() as pool:
            steps = [pool.submit(make_prefix, linux), pool.submit(install_python), pool.submit(build_kernels, linux)]
        for step in steps:
            step.result()
    if arguments[:1] == ["--python"]:
        return python(*arguments[1:])
    arguments = arguments[1:] if arguments[:1] == ["--all"] else [*SELECTION, *arguments]
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.npz")
        run("env", f"GENLOOP_CACHE={HOME / 'cache'}", "GENLOOP_CACHE_GB=1", linux, "-m", FIRST_COMMAND, answer)
        os.environ["GENLOOP_LINUX_ANSWER"] = on_windows(answer)
        return python("-m", "pytest", *arguments)


sys.exit(main(sys.argv[1:]))
