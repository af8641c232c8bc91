"""Makes the virtual environments that the scripts use. Needs only Python itself.

References and peers live outside the checkout, each apart from genloop: onnxruntime-genai installs the CPU build of
onnxruntime over the GPU one, and the product must work without torch.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTSIDE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "genloop-dev"
REFERENCE = [
    ["torch==2.13.0"],
    ["transformers", "onnxruntime-genai==0.18.0", "onnx", "onnx-ir", "outlines", "psutil", "llguidance"],
    ["mobius-onnx==0.1.0", "peft", "pillow", "soundfile", "soxr", "librosa", "num2words", "onnxscript"],
]
OPTIMUM = [["torch==2.13.0"], ["optimum-onnx[onnxruntime]==0.1.0", "transformers<4.58", "onnxscript", "psutil"]]
OPENVINO = [
    ["torch==2.13.0"],
    ["openvino==2026.4.1", "nncf==3.4.0", "optimum~=2.3.0", "transformers<5.6", "huggingface-hub<1.22", "requests"],
    ["--no-deps", "optimum-intel==2.2.0"],  # or it brings torchvision, and with that another torch
]
EARLY_BUILDERS = [["torch==2.13.0"], ["transformers==4.47.1", "onnx==1.17.0", "onnxruntime==1.20.1"]]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


@contextlib.contextmanager
def alone_with(folder: Path) -> Iterator[None]:
    """Keeps parallel tests from making the same folder at once. On Windows nothing is locked."""
    OUTSIDE.joinpath("locks").mkdir(parents=True, exist_ok=True)
    with (OUTSIDE / "locks" / hashlib.sha256(bytes(folder)).hexdigest()[:16]).open("w") as file:
        if os.name != "nt":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def ensure(folder: Path, installs: list[list[str]], stamp: str = "") -> Path:
    """The environment's Python, after running each `pip install` unless that was done before."""
    with alone_with(folder):
        return _ensure(folder, installs, stamp)


def _ensure(folder: Path, installs: list[list[str]], stamp: str) -> Path:
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    record = folder / "installed.txt"
    wanted = f"{installs}\n{stamp}"
    if python.exists() and record.exists() and wanted in record.read_text(encoding="utf-8").split("\0"):
        return python
    print(f"Setting up {folder} ...", file=sys.stderr)
    if not python.exists():
        shutil.rmtree(folder, ignore_errors=True)
        venv.create(folder, with_pip=True)
    for install in installs:
        if subprocess.call([python, "-m", "pip", "install", "--quiet", *install], stdout=sys.stderr):
            sys.exit(f"Could not install {' '.join(install)} into {folder}.")
    with record.open("a", encoding="utf-8") as file:
        file.write(wanted + "\0")
    return python


def product(extras: str = "") -> Path:
    """genloop itself, editable, in .venv."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("genloop needs Python 3.11 or later.")
    built_from = [ROOT / "pyproject.toml", ROOT / "genloop/runtime/compiler.py", *sorted(ROOT.glob("kernels/cpu/*"))]
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in built_from)).hexdigest()
    return ensure(ROOT / ".venv", [["--editable", f"{ROOT}{extras}"]], stamp)


def reference() -> Path:
    """transformers, torch and onnxruntime-genai."""
    return ensure(OUTSIDE / "reference", REFERENCE)


def optimum() -> Path:
    """optimum's exporter and its own generation loop, which need an older transformers."""
    return ensure(OUTSIDE / "optimum", OPTIMUM)


def openvino() -> Path:
    """OpenVINO and its exporter, for the benchmark."""
    return ensure(OUTSIDE / "openvino", OPENVINO)


def early_builders() -> Path:
    """What the model builders of onnxruntime-genai 0.2 to 0.7 import."""
    return ensure(OUTSIDE / "early-builders", EARLY_BUILDERS)


def early_builder(version: str) -> Path:
    """The folder with that release's builder.py. It is taken from the Windows wheel, which all have."""
    folder = OUTSIDE / f"early-builder-{version}"
    package = "onnxruntime-genai-directml" if version == "0.2.0rc4" else "onnxruntime-genai"
    wheel = ["--no-deps", "--only-binary=:all:", "--platform=win_amd64", "--python-version=3.11"]
    ensure(early_builders().parents[1], [[*wheel, "--upgrade", f"--target={folder}", f"{package}=={version}"]])
    return folder / "onnxruntime_genai" / "models"


def hand_over(*command: str | Path) -> None:
    """Becomes that command, so that Ctrl-C and the exit status are its own."""
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], list(map(str, command)))
