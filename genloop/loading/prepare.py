"""Runs the graph passes, and keeps their result in the disk cache.

A warm start parses no graph in Python, so genloop.graph and onnx_ir are imported only where an entry is built.
"""

import dataclasses
import functools
import gc
import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from genloop.manifest import Manifest, Recipe, TensorNames
from genloop.storage import store
from genloop.storage.entries import Lease, portable_name
from genloop.storage.files import write_json

if TYPE_CHECKING:
    from genloop.graph.file import GraphFile

_FACTS = "prepared.json"
_COPY = "source.data"  # and a number: the copies of the user's data files

# A function, or a `functools.partial` of one, that changes a stage's graph before the usual passes.
GraphEdit = Callable[["GraphFile"], object]


@dataclass(frozen=True)
class Prepared:
    """A rewritten graph in the disk cache, and what the passes found out about it."""

    graph: Path
    lease: Lease
    weights_folder: str | None  # where the graph's external data is, if not beside it
    precision: str
    widened: list[str]  # the 16-bit types that it had
    rewrites: list[str]  # the passes that changed it
    native: bool  # it needs the native kernels
    invariant: bool  # no operator is left whose bits may depend on the number of rows
    sources: list[str]  # the original graph and its data files
    # The rest is for a decoder.
    found: dict[str, Any] = field(default_factory=dict)  # fields of the manifest, as the graph has them
    obstacle: str | None = None  # why past and present cannot share a buffer
    native_caches: list[list[int]] = field(default_factory=list)  # see `native_attention`
    windowed: bool = False  # some layer has a sliding window
    half_logits: bool = False  # they were declared as float16
    lora: dict[str, list[tuple[str, int]]] = field(default_factory=dict)  # see `add_lora_inputs`

    def completed(self, manifest: Manifest) -> Manifest:
        """The manifest with the names and sizes that the graph has."""
        names = dict(self.found["names"])
        for kind in ("cache", "states"):  # JSON has made lists of the tuples
            names[kind] = tuple(map(tuple, names[kind]))
        names["layers"] = tuple(names["layers"])
        fields: dict[str, Any] = self.found | {"names": TensorNames(**names)}
        fields["cache_shapes"] = tuple(map(tuple, fields["cache_shapes"]))
        return dataclasses.replace(manifest, **fields)


def prepare_decoder(manifest: Manifest, recipe: Recipe) -> Prepared:
    def rewrite(folder: Path, scratch: Path) -> dict[str, Any]:
        from genloop.graph.file import GraphFile
        from genloop.graph.pipeline import rewrite_decoder

        file = GraphFile(manifest.decoder)
        _copy_weights(file, manifest, folder)
        return rewrite_decoder(file, manifest, recipe, folder, scratch)

    return _cached([manifest, recipe], rewrite, manifest)


def prepare_stage(
    role: str, manifest: Manifest, recipe: Recipe, edit: GraphEdit | None, output_types: Mapping[str, int]
) -> Prepared:
    def rewrite(folder: Path, scratch: Path) -> dict[str, Any]:
        from genloop.graph.pipeline import read_stage, rewrite_stage

        file = read_stage(role, manifest)
        _copy_weights(file, manifest, folder)
        if edit:
            edit(file)
        return rewrite_stage(role, file, manifest, recipe, output_types, folder, scratch)

    edit_key = _edit_key(edit) if edit else None
    return _cached([role, manifest, recipe, edit_key, output_types], rewrite, manifest)


def preparing_code() -> str:
    """The digest of the code that prepares a graph. It is read at the first load, and an upgrade leaves it as it is."""
    return store.code_digest("graph", "loading")


def _copy_weights(file: "GraphFile", manifest: Manifest, folder: Path) -> None:
    """Weights are mapped, so an overwritten file would change a loaded model, and a truncated one end the process."""
    if manifest.lease is None:  # a leased conversion never changes
        file.copy_data(folder / _COPY)


def _edit_key(edit: Any) -> list[Any]:
    """Names an edit in the cache's key. Edits come from the vision and speech packages."""
    if isinstance(edit, functools.partial):
        return [*_edit_key(edit.func), edit.args, edit.keywords]
    return [edit.__module__, edit.__qualname__, store.code_digest("vision", "speech")]


def _cached(key: list[Any], rewrite: Callable[[Path, Path], dict[str, Any]], manifest: Manifest) -> Prepared:
    """`rewrite` takes the entry's folder and a scratch folder, and returns the fields of a Prepared.

    Their paths are kept relative to the model's folder, since that and the entry may move.
    """
    model = manifest.folder
    copies_weights = manifest.lease is None  # a conversion's entry must not serve a user's folder of the same content

    def build(folder: Path) -> list[Path]:
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            facts = rewrite(folder, Path(scratch))
            gc.collect()  # the graph has cycles, and keeps its files mapped
        if facts["weights_folder"] == str(folder.resolve()):
            facts["weights_folder"] = None
        else:  # the weights have been written anew
            for copy in folder.glob(f"{_COPY}.*"):
                copy.unlink()
        if facts["weights_folder"]:
            facts["weights_folder"] = portable_name(Path(facts["weights_folder"]), model.resolve())
        sources = list(map(Path, facts["sources"]))
        write_json(folder / _FACTS, facts | {"sources": [portable_name(source, model) for source in sources]})
        return sources

    lease = store.leased("prepared", [*key, copies_weights, ort.__version__, preparing_code()], build, model)
    facts = json.loads((lease.path / _FACTS).read_bytes())
    facts["sources"] = [str(model / name) for name in facts["sources"]]
    if facts["weights_folder"]:
        facts["weights_folder"] = str(model.resolve() / facts["weights_folder"])
    return Prepared(lease.path / "model.onnx", lease, **facts)
