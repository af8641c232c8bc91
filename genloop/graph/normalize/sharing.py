"""Rewrites attention that appends to its cache into GroupQueryAttention, on a copy, and proves the copy equal."""

import onnx_ir as ir

from genloop.graph.analysis import position_limit
from genloop.graph.nodes import named
from genloop.graph.normalize import forms, tidy
from genloop.graph.normalize.attention import AttentionWriter
from genloop.graph.normalize.columns import constant_cuts
from genloop.graph.normalize.gelus import fuse_gelus
from genloop.graph.normalize.mismatch import Mismatch
from genloop.graph.normalize.norms import fuse_norms, fuse_residuals, standard_rms_norms
from genloop.graph.normalize.positions import look_up_positions
from genloop.graph.normalize.regions import find_region, refuse_cuts
from genloop.graph.normalize.rotary import RotaryReader
from genloop.graph.normalize.scores import read_scores
from genloop.graph.normalize.sides import Sides
from genloop.graph.normalize.weightless import Hollow, Sizes, agree
from genloop.manifest import Manifest

_PROBES = ((Sizes(2, 5, 0), 1.0), (Sizes(1, 4, 7), 3.0), (Sizes(2, 1, 9), 0.3))  # and how large the data is
_CONTEXTS = range(16, (1 << 20) + 1)
_PROBED_WINDOW = 64  # longer ones are known from the mask alone


def with_shared_cache(model: ir.Model, manifest: Manifest) -> ir.Graph:
    """A new graph, or a Mismatch. `model` stays as it is."""
    graph = model.graph.clone()
    tidy.plain_weights(graph)
    tidy.fold_constants(model, graph)
    if (context := position_limit(graph, manifest)) not in _CONTEXTS:
        raise Mismatch(f"its context of {context:,} positions cannot be probed")
    original = Hollow(model, graph, manifest, everything=True)
    forms.observe(graph, original)
    tidy.drop_idle_nodes(graph, casts=not original.is_widened)
    tidy.gemms_as_matmuls(graph)
    standard_rms_norms(graph)
    fuse_norms(graph)
    fuse_gelus(graph)

    sides, inputs, outputs = Sides(model, graph, manifest), named(graph.inputs), named(graph.outputs)
    refuse_cuts(graph, sides.data)
    rotaries, layers = RotaryReader(sides, context), []
    for keys, values in zip(manifest.names.cache[::2], manifest.names.cache[1::2], strict=True):
        pasts, presents = [inputs[keys[0]], inputs[values[0]]], [outputs[keys[1]], outputs[values[1]]]
        region = find_region(pasts, presents, sides.data)
        layers.append((region, read_scores(region, sides, context), rotaries.read(region), pasts, presents))
    look_up_positions(graph, sides, context)
    attention = AttentionWriter(graph, manifest)
    for layer in layers:
        attention.write(*layer)
    attention.finish()
    fuse_residuals(graph)
    constant_cuts(graph)

    longest = min(context, manifest.long_rope or context, _PROBED_WINDOW + 4)
    windows = {scores.window for _, scores, *_ in layers if 0 < scores.window <= longest - 4}
    candidate = Hollow(model, graph, manifest)
    for sizes, loudness in (*_PROBES, *((Sizes(1, 5, window - 1), 1.0) for window in windows)):
        want, got = (hollow.run(sizes, loudness=loudness) for hollow in (original, candidate))
        if not all(name in want and agree(want[name], array) for name, array in got.items()):
            raise Mismatch("its attention does not compute what GroupQueryAttention does")
    attention.settle_tables()
    return graph
