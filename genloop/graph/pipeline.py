"""The order of the graph passes, for a decoder and for any other stage. Each returns the fields of a `Prepared`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from genloop.graph import analysis, signature
from genloop.graph.file import GraphFile
from genloop.graph.invariance import is_invariant
from genloop.graph.native.attention import native_attention
from genloop.graph.native.chains import join_steps, native_selects
from genloop.graph.native.encoders import native_encoder
from genloop.graph.native.linear import native_matmuls
from genloop.graph.nodes import named
from genloop.graph.normalize import normalize_decoder, share_cache
from genloop.graph.normalize.functions import set_functions_apart
from genloop.graph.normalize.windows import restore_windows
from genloop.graph.optimize.boundaries import cast_outputs, one_type_for_each_pair
from genloop.graph.optimize.hidden_states import expose_hidden_states
from genloop.graph.optimize.lengths import direct_lengths
from genloop.graph.optimize.logit_rows import wanted_logit_rows
from genloop.graph.optimize.long_rope import tables_as_inputs
from genloop.graph.optimize.lora import add_lora_inputs
from genloop.graph.optimize.ragged import ragged_batches
from genloop.graph.optimize.reshapes import fold_weight_reshapes
from genloop.graph.optimize.widen import widen
from genloop.graph.weights import INLINE_BYTES
from genloop.manifest import Manifest, Recipe

_FOUND = ("names", "vocab_size", "context_length", "kv_heads", "head_dim", "single_steps", "long_rope")


def rewrite_decoder(file: GraphFile, manifest: Manifest, recipe: Recipe, folder: Path, scratch: Path) -> dict[str, Any]:
    manifest = normalize_decoder(file, manifest)
    graph = file.model.graph
    precision = analysis.precision_of(graph)
    has_half_logits = named(graph.outputs)[manifest.names.logits].dtype == ir.DataType.FLOAT16
    widened = widen(file.model, recipe.widen, scratch)
    applied = {"float32 arithmetic": bool(widened)}

    manifest = signature.completed(graph, manifest)
    presents = one_type_for_each_pair(graph, manifest.names.cache + manifest.names.states)
    was_in_place = analysis.writes_in_place(graph, manifest)
    is_refused = not was_in_place and not recipe.attends_in_float32 and ir.DataType.FLOAT in presents.values()
    obstacle = "the device's GroupQueryAttention has no float32" if is_refused else share_cache(file, manifest)
    manifest, applied["sliding windows"] = restore_windows(file.model, manifest, recipe.honours_windows)
    manifest, applied["long rope tables"] = _settle_context(graph, manifest, folder)
    applied["hidden states"] = expose_hidden_states(graph, manifest)
    applied["cast outputs"] = cast_outputs(graph, presents)

    in_place = analysis.writes_in_place(graph, manifest)
    windowed = analysis.has_windows(graph)
    applied["shared cache"] = in_place and not was_in_place
    applied["wanted logit rows"] = wanted_logit_rows(graph, manifest)
    applied["direct lengths"] = in_place and direct_lengths(graph, manifest)
    applied["weight reshapes"] = fold_weight_reshapes(graph)
    lora = add_lora_inputs(graph, manifest, recipe.adapted)
    matmuls, attention = _go_native(graph, manifest, recipe, folder, in_place=in_place, quantized="int" in precision)
    applied |= {"native matmuls": matmuls, "native attention": attention}
    applied["ragged batches"] = in_place and recipe.ragged and ragged_batches(graph)

    found = {name: getattr(manifest, name) for name in _FOUND} | {"names": dataclasses.asdict(manifest.names)}
    return _saved(file, folder, applied, whole=recipe.own_weights or matmuls or bool(widened)) | {
        "precision": precision,
        "widened": widened,
        "native": matmuls or attention,
        "found": found,
        "obstacle": None if in_place else obstacle or "more than one operator touches its cache",
        "windowed": windowed,
        "half_logits": has_half_logits,
        "lora": lora,
    }


def _settle_context(graph: ir.Graph, manifest: Manifest, folder: Path) -> tuple[Manifest, bool]:
    """Ends the context where the graph stops being right, and returns whether a long rope's tables became inputs."""
    threshold, positions = tables_as_inputs(graph, manifest.names.mask, folder) or (manifest.long_rope, 0)
    analysis.refuse_unknown_branches(graph, manifest)
    limit = analysis.position_limit(graph, manifest, positions)
    if threshold and not positions:  # the graph must pick the long tables itself, in one pass over the first positions
        has_long_pass = not manifest.single_steps or manifest.first_pass
        if not (has_long_pass and analysis.switches_at(graph, threshold)):
            limit = min(limit, threshold)
    threshold = threshold if threshold < limit else 0
    return dataclasses.replace(manifest, context_length=limit, long_rope=threshold), bool(positions)


def _go_native(
    graph: ir.Graph, manifest: Manifest, recipe: Recipe, folder: Path, *, in_place: bool, quantized: bool
) -> tuple[bool, bool]:
    """Returns whether the kernels took the matmuls, and whether the attention."""
    if not recipe.lanes:
        return False, False
    matmuls = native_matmuls(graph)
    cache_type = ir.DataType.FLOAT16 if matmuls and quantized else ir.DataType.FLOAT
    attention = in_place and native_attention(graph, manifest, cache_type)
    if matmuls or attention:
        native_selects(graph)
        join_steps(graph, folder / "packed.bin", recipe.lanes, apart=recipe.steps_apart)
    return matmuls, attention


def rewrite_stage(
    file: GraphFile, recipe: Recipe, output_types: Mapping[str, int], folder: Path, scratch: Path
) -> dict[str, Any]:
    set_functions_apart(file.model)
    graph = file.model.graph
    precision, widened = analysis.precision_of(graph), widen(file.model, recipe.widen, scratch)
    applied = {"float32 arithmetic": bool(widened), "cast outputs": cast_outputs(graph, output_types)}
    applied["weight reshapes"] = fold_weight_reshapes(graph)
    native = applied["native kernels"] = bool(recipe.lanes) and native_encoder(
        graph, folder, recipe.lanes, recipe.steps_apart
    )
    facts = {"precision": precision, "widened": widened, "native": native}
    return _saved(file, folder, applied, whole=recipe.own_weights or native or bool(widened)) | facts


def _saved(file: GraphFile, folder: Path, applied: dict[str, bool], *, whole: bool) -> dict[str, Any]:
    """A graph's data must lie under one folder, so beside packed or new weights the others are copied too."""
    tensors = (value.const_value for value in file.model.graph.initializers.values())
    inline = sum(t.nbytes for t in tensors if t is not None and not isinstance(t, ir.ExternalTensor))
    weights_folder = None
    if whole or inline > 1024 * INLINE_BYTES:
        file.save_whole(folder)
    else:
        weights_folder = file.save_graph(folder)
    return {
        "weights_folder": weights_folder and str(weights_folder),
        "rewrites": [name for name, changed in applied.items() if changed],
        "invariant": is_invariant(file.model.graph),
        "sources": list(map(str, file.sources)),
    }
