"""The graph passes in their order: `rewrite_decoder` for a decoder, `rewrite_stage` for any other graph.

A pass is a function that changes the graph in place. One that matches nothing leaves the graph alone, and says so in
its result. To add a pass, write it under normalize/, optimize/ or native/, and give it a line here.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from genloop.graph import analysis
from genloop.graph.file import GraphFile
from genloop.graph.native.attention import native_attention
from genloop.graph.native.chains import join_steps, native_selects
from genloop.graph.native.linear import narrow_activations, native_matmuls
from genloop.graph.nodes import named
from genloop.graph.normalize.builder_constants import repair_embedding_scale, repair_l2_norms
from genloop.graph.normalize.causal_mask import repair_causal_mask
from genloop.graph.normalize.cross_attention import encoder_for_decoder, take_cross_inputs
from genloop.graph.normalize.dynamic_quantization import blockwise_products
from genloop.graph.normalize.long_rope import normalize_long_rope
from genloop.graph.normalize.shared_cache import share_cache
from genloop.graph.normalize.signature import logits_for_every_token, plain_inputs
from genloop.graph.normalize.stretched_rope import repair_stretched_ropes
from genloop.graph.normalize.subgraphs import set_functions_apart, unmerge
from genloop.graph.normalize.text_positions import one_position_for_each_token
from genloop.graph.normalize.weightless import detect_single_steps
from genloop.graph.normalize.windows import restore_windows, trust_known_exporters
from genloop.graph.optimize.dtypes import cast_outputs, one_type_for_each_pair, widen
from genloop.graph.optimize.head import expose_hidden_states, wanted_logit_rows
from genloop.graph.optimize.image_features import merge_features
from genloop.graph.optimize.layers import expose_layers
from genloop.graph.optimize.lengths import direct_lengths, ragged_batches
from genloop.graph.optimize.long_rope import settle_long_rope
from genloop.graph.optimize.lora import add_lora_inputs
from genloop.graph.optimize.plain_operators import plain_operators, refuse_other_forms
from genloop.graph.optimize.reshapes import fold_weight_reshapes
from genloop.graph.weights import INLINE_BYTES
from genloop.manifest import PACKED_WEIGHTS, Manifest, Recipe

Facts = dict[str, Any]  # the fields of a `genloop.loading.prepare.Prepared`

_MAX_INLINE_BYTES = 1024 * INLINE_BYTES  # of all the tensors that stay inside a graph's file
# The fields of the manifest that the passes fill in or correct, besides `names`.
_FOUND = ("vocab_size", "context_length", "kv_heads", "head_dim", "cache_shapes", "single_steps", "long_rope")


def normalize_decoder(file: GraphFile, manifest: Manifest) -> Manifest:
    """The first passes of `rewrite_decoder`, which give every exporter's graph one signature.

    Afterwards it takes ids or embeddings, perhaps a mask and positions, and pasts of any length from 0.
    """
    graph = file.model.graph
    was_merged = unmerge(file.model, with_past=True)
    set_functions_apart(file.model)
    blockwise_products(graph)
    if "encoder" in manifest.stages:
        take_cross_inputs(graph, manifest)
    manifest = plain_inputs(graph, manifest)
    one_position_for_each_token(graph, manifest)
    completed = analysis.complete_manifest(graph, manifest)  # also refuses a graph that does not fit its config
    completed = normalize_long_rope(file.model, completed)
    manifest = dataclasses.replace(manifest, long_rope=completed.long_rope, context_length=completed.context_length)
    manifest = trust_known_exporters(file.model, manifest)
    repair_causal_mask(file.model, completed)
    logits_for_every_token(graph, manifest)
    single_steps = detect_single_steps(file.model, completed, was_merged=was_merged)
    return dataclasses.replace(manifest, single_steps=single_steps)


def rewrite_decoder(file: GraphFile, manifest: Manifest, recipe: Recipe, folder: Path, scratch: Path) -> Facts:
    """Writes the rewritten graph into `folder`. `scratch` holds temporary files until then."""
    graph = file.model.graph
    applied: dict[str, bool] = {}  # whether each pass changed the graph, under the name that `genloop inspect` shows

    manifest = normalize_decoder(file, manifest)
    manifest, applied["stretched rope tables"] = repair_stretched_ropes(file.model, manifest)
    applied["embedding scale"] = repair_embedding_scale(file.model, manifest)

    # Types.
    precision = analysis.precision_of(graph)
    half_logits = named(graph.outputs)[manifest.names.logits].dtype == ir.DataType.FLOAT16
    widened = widen(file.model, recipe.widen, scratch)
    applied["float32 arithmetic"] = bool(widened)
    applied["epsilon of L2 norms"] = repair_l2_norms(file.model)  # after widening, so that its gain is not rounded
    manifest = analysis.complete_manifest(graph, manifest)
    present_types = one_type_for_each_pair(graph, manifest.names.cache + manifest.names.states)

    # Attention and its cache.
    was_in_place = analysis.writes_in_place(graph, manifest)
    if not was_in_place and not recipe.attends_in_float32 and ir.DataType.FLOAT in present_types.values():
        obstacle: str | None = "the device's GroupQueryAttention has no float32"
    else:
        obstacle = share_cache(file, manifest)
    manifest, applied["sliding windows"] = restore_windows(file.model, manifest, recipe.honours_windows)
    manifest, applied["long rope tables"] = settle_long_rope(graph, manifest, folder)

    # Outputs.
    applied["hidden states"] = expose_hidden_states(graph, manifest)
    layers = expose_layers(graph, manifest) if recipe.exposes_layers else ()
    manifest = dataclasses.replace(manifest, names=dataclasses.replace(manifest.names, layers=layers))
    applied["layers' hidden states"] = bool(layers)
    applied["cast outputs"] = cast_outputs(graph, present_types)

    # Less work at each pass, and inputs for adapters.
    in_place = analysis.writes_in_place(graph, manifest)
    windowed = analysis.has_windows(graph)
    applied["shared cache"] = in_place and not was_in_place
    applied["wanted logit rows"] = wanted_logit_rows(graph, manifest)
    if in_place:
        applied["direct lengths"] = direct_lengths(graph, manifest)
    applied["weight reshapes"] = fold_weight_reshapes(graph)
    lora = add_lora_inputs(graph, manifest, recipe.adapted)

    # The native CPU kernels.
    matmuls = False
    native_caches = []
    if recipe.lanes:
        matmuls = native_matmuls(graph)
    if recipe.lanes and in_place:
        native_caches = native_attention(graph, manifest)
    attention = bool(native_caches)
    if matmuls or attention:
        native_selects(graph)
        join_steps(graph, folder / PACKED_WEIGHTS, recipe.lanes, apart=recipe.steps_apart)
    applied["native matmuls"] = matmuls
    applied["native attention"] = attention

    # Any stock attention that is left.
    if in_place and recipe.ragged and not attention:
        applied["ragged batches"] = ragged_batches(graph)
    if recipe.plain_operators:
        refuse_other_forms(graph, manifest.decoder, manifest.names.mask, in_place=in_place)
        head_dim = 0 if manifest.has_uneven_cache else manifest.head_dim
        applied["plain operators"] = plain_operators(graph, manifest.names.positions, head_dim)

    found = {name: getattr(manifest, name) for name in _FOUND}
    return {
        **_save(file, folder, applied, whole=recipe.own_weights or matmuls or bool(widened)),
        "precision": precision,
        "widened": widened,
        "native": matmuls or attention,
        "found": {"names": dataclasses.asdict(manifest.names), **found},
        "obstacle": None if in_place else obstacle or "more than one operator touches its cache",
        "native_caches": native_caches,
        "windowed": windowed,
        "half_logits": half_logits,
        "lora": lora,
    }


def read_stage(role: str, manifest: Manifest) -> GraphFile:
    """The graph that `rewrite_stage` starts from."""
    if role == "encoder" and not manifest.decodes_frames:
        return encoder_for_decoder(manifest)
    return GraphFile(manifest.stages.get(role, manifest.decoder))


def rewrite_stage(
    role: str,
    file: GraphFile,
    manifest: Manifest,
    recipe: Recipe,
    output_types: Mapping[str, int],
    folder: Path,
    scratch: Path,
) -> Facts:
    """Like `rewrite_decoder`, for a graph without a shared cache. `output_types` is for `cast_outputs`."""
    graph = file.model.graph
    applied: dict[str, bool] = {}

    if role == "embedding":
        merge_features(graph, manifest.names)
    if role == "first pass":
        expose_hidden_states(graph, manifest)
        if manifest.names.layers:
            expose_layers(graph, manifest)
        wanted_logit_rows(graph, manifest)
    set_functions_apart(file.model)
    precision = analysis.precision_of(graph)
    widened = widen(file.model, recipe.widen, scratch)
    applied["float32 arithmetic"] = bool(widened)
    applied["cast outputs"] = cast_outputs(graph, output_types)
    applied["weight reshapes"] = fold_weight_reshapes(graph)
    if recipe.plain_operators:
        applied["plain operators"] = plain_operators(graph)
    native = False
    if recipe.lanes:
        native = native_encoder(graph, folder, recipe.lanes, recipe.steps_apart)
    applied["native kernels"] = native

    return {
        **_save(file, folder, applied, whole=recipe.own_weights or native or bool(widened)),
        "precision": precision,
        "widened": widened,
        "native": native,
    }


def native_encoder(graph: ir.Graph, folder: Path, lanes: int, apart: bool = False) -> bool:
    """The native passes of `rewrite_stage`. If they cover anything, the graph must be saved whole into `folder`."""
    if not native_matmuls(graph):
        return False
    narrow_activations(graph)
    join_steps(graph, folder / PACKED_WEIGHTS, lanes, apart=apart)
    return True


def _save(file: GraphFile, folder: Path, applied: dict[str, bool], *, whole: bool) -> Facts:
    """With `whole`, all weights go into `folder`: a graph's data must lie under one folder, and some is there now."""
    tensors = [value.const_value for value in file.model.graph.initializers.values()]
    inline = [tensor for tensor in tensors if tensor is not None and not isinstance(tensor, ir.ExternalTensor)]
    weights_folder = None
    if whole or sum(tensor.nbytes for tensor in inline) > _MAX_INLINE_BYTES:
        file.save_whole(folder)
    else:
        weights_folder = file.save_graph(folder)
    return {
        "weights_folder": None if weights_folder is None else str(weights_folder),
        "rewrites": [name for name, changed in applied.items() if changed],
        "invariant": analysis.is_invariant(file.model.graph),
        "sources": list(map(str, file.sources)),
    }
