"""The commands that errors give as their remedy, and which wheels of onnxruntime are installed.

genloop is not on PyPI, so a command names an extra's packages: that works whether genloop came from a checkout or a
wheel. Double quotes are the only ones that every shell takes, cmd.exe included.
"""

import os
import re
from pathlib import Path

import onnxruntime as ort

# As in pyproject.toml.
EXTRAS = {
    "cuda": ("cupy-cuda13x", "onnxruntime-gpu[cuda,cudnn]>=1.27"),
    "cuda12": ("cupy-cuda12x", "onnxruntime-gpu[cuda,cudnn]>=1.24,<1.27"),
    "webgpu": ("onnxruntime-ep-webgpu",),
    "ray": ("ray[data]>=2.50",),
}
DIRECTML_COMMAND: str = "python -m genloop.directml_setup"

# The wheels that all install the package `onnxruntime`. DirectML's placeholder, of version +directml, holds no files.
_WHEEL = re.compile(
    r"(onnxruntime(?:_(?:gpu|directml|openvino|qnn|rocm|migraphx|training|webgpu|windowsml))?)-.*(?<!\+directml)"
    r"\.dist-info"
)


def install_command(*requirements: str) -> str:
    words = (word if re.fullmatch(r"[\w-]+", word) else f'"{word}"' for word in requirements)
    return f"python -m pip install {' '.join(words)}"


def uninstall_command(*names: str) -> str:
    return f"python -m pip uninstall -y {' '.join(names)}"


def onnxruntime_wheels() -> list[str]:
    """Those in the folder that onnxruntime was imported from. It lists that folder, and opens no file."""
    try:
        entries = os.listdir(Path(ort.__file__).parents[1])  # noqa: PTH208 (making paths takes several times as long)
    except OSError:  # a frozen application
        return []
    return sorted({match[1].replace("_", "-") for match in map(_WHEEL.fullmatch, entries) if match})
