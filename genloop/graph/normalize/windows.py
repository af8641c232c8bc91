"""Gives each layer the sliding window that the config states, or ends the context where a window would begin to act."""

import dataclasses
import re

import numpy as np
import onnx_ir as ir

from genloop.graph.analysis import has_windows, is_from_builder, position_limit
from genloop.graph.nodes import attribute, before_cast, made_by, named, nodes_of
from genloop.graph.normalize.probe import Mismatch
from genloop.graph.normalize.weightless import ProbeSizes, WeightlessDecoder
from genloop.manifest import Manifest

_ATTENTION = "GroupQueryAttention"
_WINDOW = "local_window_size"
_MARK = 1e30  # a value so large that any attention to it shows


def trust_known_exporters(model: ir.Model, manifest: Manifest) -> Manifest:
    """Rules out a possible window if this graph's exporter would have stated it, in the graph or in its own config.

    The converter does. So does onnxruntime-genai's builder, from the release on that first wrote the attribute.
    """
    has_attribute = any(_WINDOW in node.attributes for node in nodes_of(model.graph, _ATTENTION))
    if model.producer_name == "genloop" or (is_from_builder(model) and has_attribute):
        return dataclasses.replace(manifest, possible_window=0)
    return manifest


def restore_windows(model: ir.Model, manifest: Manifest, honoured: bool) -> tuple[Manifest, bool]:
    """Also returns whether the graph changed. `honoured` says whether the device's attention reads its window."""
    graph = model.graph
    before = _windows(graph)
    context = position_limit(graph, manifest)
    limits = []
    if 0 < manifest.window < context and not _put_back(model, manifest):
        limits.append(manifest.window)
    if 0 < manifest.possible_window < context and not has_windows(graph):
        limits.append(manifest.possible_window)
    if not honoured:
        limits += [window for window in _windows(graph) if 0 < window < context]
    if limits:
        manifest = dataclasses.replace(manifest, context_length=min(limits))
    return manifest, _windows(graph) != before


def _windows(graph: ir.Graph) -> list[int]:
    return [attribute(node, _WINDOW, -1) for node in nodes_of(graph, _ATTENTION)]


def _put_back(model: ir.Model, manifest: Manifest) -> bool:
    """Sets the stated windows where it can. Returns whether the graph has them now, or had them already."""
    graph = model.graph
    outputs = named(graph.outputs)
    attentions = {}  # the node that writes each layer's values, if it is of the kind that takes a window
    for index, (past, present) in enumerate(manifest.names.cache[1::2]):
        number = re.search(r"\d+", past)  # a hybrid's other layers count too
        layer = int(number[0]) if number else index
        attentions[layer] = made_by(before_cast(outputs[present]), _ATTENTION)
    nodes = {layer: node for layer, node in attentions.items() if node is not None}
    if len(nodes) < len(attentions):
        sliding = [manifest.sliding_layers is None or layer in manifest.sliding_layers for layer in attentions]
        return not any(sliding) or _hides_the_oldest(model, manifest, sliding)
    if manifest.sliding_layers is None or len(nodes) < len(nodes_of(graph, _ATTENTION)):
        return has_windows(graph)  # which node is to have one is unknown, unless the exporter knew it
    for layer, node in nodes.items():
        if layer in manifest.sliding_layers:
            node.attributes[_WINDOW] = ir.AttrInt64(_WINDOW, manifest.window)
        else:
            node.attributes.pop(_WINDOW, None)
    return True


def _hides_the_oldest(model: ir.Model, manifest: Manifest, sliding: list[bool]) -> bool:
    """Whether, in each of those layers, the first token past the window pays no attention to position 0."""
    presents = [present for _, present in manifest.names.cache]
    carried = {}
    for present, (heads, head_dim) in zip(presents, manifest.cache_shapes, strict=True):
        carried[present] = np.zeros((1, heads, manifest.window, head_dim), np.float32)
    for values, slides in zip(presents[1::2], sliding, strict=True):
        if slides:
            carried[values][:, :, 0] = _MARK
    try:
        results = WeightlessDecoder(model, model.graph, manifest).run(
            ProbeSizes(1, 1, manifest.window), carried=carried
        )
    except Mismatch:
        return False
    return all(np.abs(array).max(initial=0) < _MARK**0.25 for name, array in results.items() if name not in presents)
