"""Compiles the CPU kernels into the wheel. Where they cannot be built, the wheel is made without them.

scripts/wheels.py sets GENLOOP_WHEEL_FOR to a system. Then they are cross-compiled for it, and a failure is an error.
"""

import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        editable = version == "editable"
        spec = importlib.util.spec_from_file_location("compiler", root / "genloop/runtime/compiler.py")
        compiler = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(compiler)
        sources = root / "kernels/cpu"
        if not editable:  # with the sources, a library that is missing can be built at first use
            build_data["force_include"][str(root / "kernels")] = "genloop/_kernels"
        glibc = compiler.GLIBC
        targets = {  # ziglang's name for it, the libraries' suffix, and the wheel's platform
            "linux": (f"x86_64-linux-gnu.{glibc}", ".so", f"manylinux_{glibc.replace('.', '_')}_x86_64"),
            "windows": ("x86_64-windows-gnu", ".dll", "win_amd64"),
        }
        command = suffix = None
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        if system := os.environ.get("GENLOOP_WHEEL_FOR"):
            target, suffix, platform = targets[system]
            command = [sys.executable, "-m", "ziglang", "cc", "-target", target]
        elif not compiler.is_x86_64():
            return

        def build(instruction_set: str) -> Path:
            library = compiler.compile_library(sources, instruction_set, folder, command)
            return library.replace(library.with_suffix(suffix)) if suffix else library

        self._scratch = tempfile.TemporaryDirectory()
        folder = Path(self._scratch.name)
        try:
            with ThreadPoolExecutor() as pool:
                libraries = list(pool.map(build, ["avx2", "avx512"]))
        except compiler.CompileError as error:
            if system:
                raise
            self.app.display_warning(f"genloop is built without its native kernels: {error}")
            return
        if editable:
            built = root / "genloop/_kernels"
            shutil.rmtree(built, ignore_errors=True)
            shutil.copytree(folder, built)
            return
        build_data["force_include"] |= {str(path): f"genloop/_kernels/{path.name}" for path in libraries}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"
