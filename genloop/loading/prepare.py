"""Keeps a rewritten decoder on disk, so that a warm start parses no graph in Python."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from genloop import store
from genloop.files import read_json, write_json
from genloop.loading.manifest import Manifest, Recipe

_FACTS = "prepared.json"


@dataclass(frozen=True)
class Prepared:
    graph: Path
    weights_folder: str | None  # where the graph's external data is, if not beside it
    precision: str
    context_length: int
    rewrites: list[str]
    native: bool
    sources: list[str]  # the original graph and its data files


def prepare(manifest: Manifest, recipe: Recipe) -> Prepared:
    def build(folder: Path) -> list[Path]:
        from genloop.loading.graph_file import GraphFile
        from genloop.loading.rewriting import rewrite

        file = GraphFile(manifest.decoder)
        write_json(folder / _FACTS, rewrite(file, manifest, recipe, folder))
        return file.sources

    entry = store.cached(
        "prepared", [manifest, recipe, ort.__version__, store.code_digest("loading", "converter")], build
    )
    return Prepared(graph=entry / "model.onnx", **read_json(entry / _FACTS))
