"""A folder for transformers.js: optimum's graphs under onnx/, in several precisions, with the configs above them."""

from pathlib import Path

from genloop.loading.layouts import configs, optimum
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    return optimum.pick_under("onnx/", files, wanted) if "config.json" in files else None


def read(folder: Path, graphs: Graphs) -> Manifest:
    return configs.described(folder, "transformers.js", graphs)
