"""Tells PyInstaller what genloop needs beyond its import statements. PyInstaller reads this module's globals."""

import contextlib
from importlib.metadata import PackageNotFoundError
from pathlib import Path

from PyInstaller.utils.hooks import collect_submodules, copy_metadata, logger

import genloop
from genloop.runtime import compiler
from genloop.storage.files import kernel_sources

_LEFT_OUT = ("genloop.bench", "genloop.batch.ray", "genloop.freezing")
# Packages whose metadata is read at run time, by themselves or by genloop.
_WITH_METADATA = ("llguidance", "onnxruntime", "onnxruntime-gpu", "onnxruntime-directml")
_KERNELS = "genloop/_kernels"

# The public names and the commands are imported by their names.
hiddenimports = collect_submodules("genloop", lambda name: not name.startswith(_LEFT_OUT))
# The disk cache's keys hold a digest of the .py files, so a frozen program shares a cache with an unfrozen one.
module_collection_mode = "pyz+py"

# A library's name holds a digest of its sources, and the CUDA kernels are compiled at run time.
datas = [(str(kernel_sources(kind)), f"{_KERNELS}/{kind}") for kind in ("cpu", "cuda")]
for _package in _WITH_METADATA:
    with contextlib.suppress(PackageNotFoundError):
        datas += copy_metadata(_package)

_built = Path(genloop.__file__).parent / "_kernels"
_libraries = [_built / compiler.library_name(kernel_sources("cpu"), name) for name in compiler.builds()]
binaries = [(str(library), _KERNELS) for library in _libraries if library.exists()]
if len(binaries) < len(_libraries):
    logger.warning("genloop's native kernels are not built, so the program will be slower. Reinstall genloop.")
