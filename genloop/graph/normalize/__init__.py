"""Brings the graphs of every exporter into the one form that the rest of genloop knows."""

import dataclasses

import onnx_ir as ir

from genloop.graph import signature
from genloop.graph.file import GraphFile
from genloop.graph.nodes import before_cast, made_by, named
from genloop.graph.normalize.branches import unmerge
from genloop.graph.normalize.chunks import takes_chunks
from genloop.graph.normalize.cross import join_encoder, take_cross_inputs
from genloop.graph.normalize.dynamic import blockwise_products
from genloop.graph.normalize.functions import set_functions_apart
from genloop.graph.normalize.inputs import plain_inputs
from genloop.graph.normalize.logits import logits_for_every_token
from genloop.graph.normalize.long_rope import stacked_rows, unstack_tables
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.norms import standard_rms_norms
from genloop.graph.normalize.sharing import with_shared_cache
from genloop.graph.normalize.tidy import plain_weights
from genloop.graph.surgery import absorb, take_apart
from genloop.manifest import Manifest


def normalize_decoder(file: GraphFile, manifest: Manifest) -> Manifest:
    """Leaves one graph that takes ids or embeddings, perhaps a mask and positions, and pasts of any length from 0."""
    graph = file.model.graph
    is_for_steps = unmerge(file.model, with_past=True) or "with_past" in manifest.decoder.name
    set_functions_apart(file.model)
    blockwise_products(graph)
    if "encoder" in manifest.stages:
        take_cross_inputs(graph, manifest)
    manifest = plain_inputs(graph, manifest)
    if rows := stacked_rows(graph):
        context = min(rows[1], manifest.context_length or rows[1])
        manifest = dataclasses.replace(manifest, long_rope=rows[0], context_length=context)
    whole = signature.completed(graph, manifest)
    logits_for_every_token(graph, named(graph.outputs)[manifest.names.logits])
    if _is_grouped(graph, whole):
        return manifest
    try:
        single_steps = not takes_chunks(file.model, whole)
    except Mismatch:  # a model's only graph also serves its prompts, so it was traced with several tokens
        single_steps = is_for_steps
    return dataclasses.replace(manifest, single_steps=single_steps)


def share_cache(file: GraphFile, manifest: Manifest) -> str | None:
    """Has attention write its cache in place, in all layers or none. Returns why not, if it does not."""
    graph = file.model.graph
    if _is_grouped(graph, manifest):
        plain_weights(graph)
        standard_rms_norms(graph)
        unstack_tables(graph)
        return None
    if manifest.single_steps:
        return "it is right for only one token at a time"
    try:
        shared = with_shared_cache(file.model, manifest)
    except Mismatch as mismatch:
        return str(mismatch)
    take_apart(graph)
    inputs, outputs = absorb(graph, shared)
    graph.inputs.extend(inputs)
    graph.outputs.extend(outputs)
    graph.opset_imports.update(shared.opset_imports)
    return None


def encoder_graph(manifest: Manifest) -> GraphFile:
    """One graph from the source to what the normalized decoder takes from it, under the decoder's names."""
    decoder = GraphFile(manifest.decoder)
    unmerge(decoder.model, with_past=True)
    take_cross_inputs(decoder.model.graph, manifest)
    file = join_encoder(manifest, decoder.model.graph)
    file.borrow_from(decoder)
    return file


def _is_grouped(graph: ir.Graph, manifest: Manifest) -> bool:
    outputs = named(graph.outputs)
    return all(made_by(before_cast(outputs[present]), "GroupQueryAttention") for _, present in manifest.names.cache)
