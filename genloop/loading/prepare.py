"""Rewrites a decoder once and keeps the result, so that a warm start parses no graph in Python."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from genloop.files import read_json, write_json
from genloop.loading import store
from genloop.loading.manifest import Manifest

_FACTS = "prepared.json"


@dataclass(frozen=True)
class Prepared:
    graph: Path
    weights_folder: str | None  # where the graph's external data is, if not beside it
    precision: str
    context_length: int
    rewrites: list[str]


def prepare(manifest: Manifest, *, own_weights: bool) -> Prepared:
    """With `own_weights` the result has a copy of the weights, and needs no session option to find them."""
    key = [manifest, own_weights, ort.__version__, store.code_digest("loading", "converter")]
    entry = store.cached("prepared", key, lambda folder: _rewrite(manifest, folder, own_weights))
    return Prepared(graph=entry / "model.onnx", **read_json(entry / _FACTS))


def _rewrite(manifest: Manifest, folder: Path, own_weights: bool) -> list[Path]:
    from genloop.loading import survey
    from genloop.loading.graph_file import GraphFile
    from genloop.loading.rewrites.logit_rows import wanted_logit_rows
    from genloop.loading.rewrites.ragged import ragged_batches

    file = GraphFile(manifest.decoder)
    graph = file.model.graph
    survey.check_decoder(graph, manifest)
    facts: dict[str, object] = {
        "precision": survey.precision_of(graph, manifest),
        "context_length": survey.position_limit(graph, manifest),
        "weights_folder": None,
    }
    passes = [wanted_logit_rows, ragged_batches]
    facts["rewrites"] = [rewrite.__name__.replace("_", " ") for rewrite in passes if rewrite(graph, manifest)]
    if own_weights:
        file.save_whole(folder)
    elif base := file.save_graph(folder):
        facts["weights_folder"] = str(base)
    write_json(folder / _FACTS, facts)
    return file.sources
