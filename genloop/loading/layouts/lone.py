"""One graph of any name, with a tokenizer beside it or one folder up. Its signature has to tell the rest."""

from pathlib import Path

from genloop.loading.layouts import configs
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    graphs = [wanted.graph] if wanted.graph else [name for name in files if name.endswith(".onnx") and "/" not in name]
    return {"decoder": graphs[0]} if len(graphs) == 1 else None


def read(folder: Path, graphs: Graphs) -> Manifest:
    return configs.described(folder, "lone graph", graphs)
