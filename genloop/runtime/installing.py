"""The commands that errors give as their remedy, and which wheels of onnxruntime are installed.

genloop is not on PyPI, so a command names an extra's packages: that works whether genloop came from a checkout or a
wheel. Double quotes are the only ones that every shell takes, cmd.exe included.

Only the standard library is imported here, since genloop.directml_setup needs that.
"""

import importlib.util
import os
import re
from pathlib import Path

# As in pyproject.toml.
EXTRAS = {
    "cuda": ("cupy-cuda13x", "onnxruntime-gpu[cuda,cudnn]>=1.28"),
    "cuda12": ("cupy-cuda12x", "onnxruntime-gpu[cuda,cudnn]>=1.26,<1.27"),
    "webgpu": ("onnxruntime-ep-webgpu",),
    "ray": ("ray[data]>=2.50",),
}
DIRECTML_COMMAND: str = "python -m genloop.directml_setup"

# The wheels that all install the package `onnxruntime`, the least specialised first.
_VARIANTS = ("", "-gpu", "-training", "-webgpu", "-openvino", "-qnn", "-rocm", "-migraphx", "-windowsml", "-directml")
ONNXRUNTIME_WHEELS = tuple(f"onnxruntime{variant}" for variant in _VARIANTS)
PLACEHOLDER_LABEL = "directml"  # in the version of the empty onnxruntime-gpu that DIRECTML_COMMAND installs


def install_command(*requirements: str) -> str:
    words = (word if re.fullmatch(r"[\w-]+", word) else f'"{word}"' for word in requirements)
    return f"python -m pip install {' '.join(words)}"


def uninstall_command(*names: str) -> str:
    return f"python -m pip uninstall -y {' '.join(names)}"


def extra_command(extra: str) -> str:
    return install_command(*EXTRAS[extra])


def is_installed(name: str) -> bool:
    from importlib import metadata

    return any(metadata.distributions(name=name))


def onnxruntime_wheels() -> dict[str, str]:
    """The version of each that lies where onnxruntime was imported from. It lists that folder, and opens no file."""
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        return {}
    try:
        entries = os.listdir(Path(spec.origin).parents[1])  # noqa: PTH208 (making paths takes several times as long)
    except OSError:  # a frozen application
        return {}
    versions = {}
    for entry in entries:
        if entry.startswith("onnxruntime") and entry.endswith(".dist-info"):
            name, _, version = entry.removesuffix(".dist-info").partition("-")
            if not version.endswith(f"+{PLACEHOLDER_LABEL}"):
                versions[name.replace("_", "-")] = version
    return {name: versions[name] for name in ONNXRUNTIME_WHEELS if name in versions}


def wheel_conflict() -> str | None:
    """Names the wheels that have overwritten each other, with the cure. That keeps the most specialised one."""
    wheels = onnxruntime_wheels()
    if len(wheels) < 2:
        return None
    kept = list(wheels)[-1]
    if kept == "onnxruntime-directml":
        cure = f"`{DIRECTML_COMMAND}`"
    else:
        cure = f"`{uninstall_command(*wheels)}`, then `{install_command(f'{kept}=={wheels[kept]}')}`"
    named = " and ".join(f"{name} {version}" for name, version in wheels.items())
    return f"{named} are installed together, and overwrite each other's files. To keep {kept}, run {cure}."
