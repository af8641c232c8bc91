"""Compiles the CPU kernels into the wheel. Where they cannot be built, the wheel is made without them."""

import importlib.util
import shutil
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
        if not compiler.is_x86_64():
            return

        self._scratch = tempfile.TemporaryDirectory()
        folder = Path(self._scratch.name)
        try:
            with ThreadPoolExecutor() as pool:
                libraries = list(
                    pool.map(lambda name: compiler.compile_library(sources, name, folder), ["avx2", "avx512"])
                )
        except compiler.CompileError as error:
            self.app.display_warning(f"genloop is built without its native kernels: {error}")
            return
        if editable:
            built = root / "genloop/_kernels"
            shutil.rmtree(built, ignore_errors=True)
            shutil.copytree(folder, built)
            return
        build_data["force_include"] |= {str(path): f"genloop/_kernels/{path.name}" for path in libraries}
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"
