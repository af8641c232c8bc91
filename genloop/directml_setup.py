"""Puts DirectML's onnxruntime into this Python's environment, for good. In a checkout it installs genloop too.

genloop requires onnxruntime-gpu, which would overwrite onnxruntime-directml at each upgrade. So an empty placeholder
takes that name, and a constraint in the environment's pip configuration keeps pip to it.
"""

# This imports only the standard library: it may run before anything is installed, and Windows cannot delete a DLL
# that is loaded.

import argparse
import ast
import base64
import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from genloop.runtime.installing import DIRECTML_COMMAND, ONNXRUNTIME_WHEELS, PLACEHOLDER_LABEL, is_installed

_DIRECTML = "onnxruntime-directml>=1.24"
_PLACEHOLDER = f"1.24.4+{PLACEHOLDER_LABEL}"  # its version: that of DirectML's last wheel
_FOLDER = Path(sys.prefix) / "genloop-directml"
_CONSTRAINTS = _FOLDER / "constraints.txt"
_SETTING = "install.constraint"
_CHECKOUT = Path(__file__).resolve().parents[1]


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True)


def write_placeholder(folder: Path) -> Path:
    """A wheel named onnxruntime-gpu that holds no files, and requires DirectML's."""
    stem = f"onnxruntime_gpu-{_PLACEHOLDER}"
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: {_PLACEHOLDER}\n"
        f"Summary: An empty placeholder, made by {DIRECTML_COMMAND}\nRequires-Dist: {_DIRECTML}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: genloop\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = ""
    for name, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
        record += f"{stem}.dist-info/{name},sha256={digest},{len(text)}\n"
    files["RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"{stem}.dist-info/{name}", text)
    return path


def _configured_constraints() -> list[str]:
    """The files of constraints that `pip install` reads."""
    listing = subprocess.check_output([sys.executable, "-X", "utf8", "-m", "pip", "config", "list"], encoding="utf-8")
    settings = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    value: str = ast.literal_eval(settings.get(_SETTING) or settings.get("global.constraint") or "''")
    return value.split()


def _set_constraint(on: bool) -> None:
    """Keeps the user's own constraints, which the environment's setting would hide."""
    before = _configured_constraints()
    files = [file for file in before if not file.endswith(f"/{_FOLDER.name}/{_CONSTRAINTS.name}")]
    if on:
        files.append(_CONSTRAINTS.as_uri())  # pip would split a path at its spaces
    if files != before:
        _pip("config", "--quiet", "--site", *(["set", _SETTING, " ".join(files)] if files else ["unset", _SETTING]))


def _remove_onnxruntime() -> None:
    """All its wheels at once, since removing one deletes the others' files."""
    if installed := list(filter(is_installed, ONNXRUNTIME_WHEELS)):
        _pip("uninstall", "--yes", *installed)


def set_up() -> None:
    with tempfile.TemporaryDirectory() as downloads:
        try:
            _pip("download", "--no-deps", "--only-binary=:all:", "--dest", downloads, _DIRECTML)
        except subprocess.CalledProcessError:
            sys.exit(
                "pip could not get onnxruntime-directml, so nothing was changed. It needs a network, and exists only "
                "for Windows on x86-64, with Python 3.11 to 3.14."
            )
        _FOLDER.mkdir(exist_ok=True)
        placeholder = write_placeholder(_FOLDER)
        _CONSTRAINTS.write_text(f"onnxruntime-gpu @ {placeholder.as_uri()}\n", "utf-8")
        _set_constraint(True)
        _remove_onnxruntime()
        needs_genloop = not is_installed("genloop") and (_CHECKOUT / "pyproject.toml").exists()
        _pip("install", placeholder, *Path(downloads).glob("*.whl"), *([_CHECKOUT] if needs_genloop else []))
    print(f"This environment now has DirectML. To go back, run `{DIRECTML_COMMAND} --undo`.")


def undo() -> None:
    _set_constraint(False)
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _remove_onnxruntime()
    _pip("install", "onnxruntime-gpu>=1.24")


def main() -> None:
    parser = argparse.ArgumentParser(DIRECTML_COMMAND, description=__doc__)
    parser.add_argument("--undo", action="store_true", help="go back to onnxruntime-gpu")
    action = undo if parser.parse_args().undo else set_up
    try:
        action()
    except subprocess.CalledProcessError:
        sys.exit("pip failed, and says why above. Close any program that uses this environment, and run this again.")
    except OSError as error:
        sys.exit(f"This environment cannot be changed ({error}). Make one with `python -m venv`, and run this in it.")


if __name__ == "__main__":
    main()
