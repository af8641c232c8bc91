"""Compiles the CPU kernels into the wheel. Where they cannot be built, the wheel is made without them.

scripts/wheels.py sets GENLOOP_WHEEL_FOR to a key of WHEELS. Then they are cross-compiled, and a failure is an error.
"""

import importlib.util
import os
import shutil
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

WHEELS = {  # the architecture, the system and the platform's tag
    "linux": ("x86_64", "linux", "manylinux_{glibc}_x86_64"),
    "windows": ("x86_64", "win32", "win_amd64"),
    "linux-arm": ("aarch64", "linux", "manylinux_{glibc}_aarch64"),
    "macos-arm": ("aarch64", "darwin", "macosx_{macos}_arm64"),
    "windows-arm": ("aarch64", "win32", "win_arm64"),
}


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
        command = suffix = None
        builds = compiler.builds()
        platform = sysconfig.get_platform()
        if wheel := os.environ.get("GENLOOP_WHEEL_FOR"):
            architecture, system, platform = WHEELS[wheel]
            platform = platform.format(glibc=compiler.GLIBC, macos=compiler.MACOS)
            builds = compiler.BUILDS[architecture]
            command = compiler.cross_compiler(architecture, system)
            suffix = ".dll" if system == "win32" else ".so"
        elif not builds:
            return

        def build(instruction_set: str) -> Path:
            library = compiler.compile_library(sources, instruction_set, folder, command)
            return library.replace(library.with_suffix(suffix)) if suffix else library

        self._scratch = tempfile.TemporaryDirectory()
        folder = Path(self._scratch.name)
        try:
            with ThreadPoolExecutor() as pool:
                libraries = list(pool.map(build, builds))
        except compiler.CompileError as error:
            if wheel:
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
        build_data["tag"] = "py3-none-" + platform.replace("-", "_").replace(".", "_")
