"""Replaces the mask that onnxruntime-genai's builder writes for MultiHeadAttention.

Its causal part is square, so it fits a whole prompt or one new token, and fails for several tokens after a past.
"""

import numpy as np
import onnx_ir as ir

from genloop.graph.analysis import position_limit
from genloop.graph.nodes import attribute, input_at, nodes_of, required_inputs
from genloop.graph.normalize.probe import Mismatch, Probe, cut_out
from genloop.graph.surgery import Writer, remove_dead_nodes
from genloop.manifest import Manifest

_BIAS_INPUT = 5  # of a MultiHeadAttention
_HIDDEN = -1e4  # a score this low has no weight
_PROMPT = 256  # tokens in the probe of a prompt


def repair_causal_mask(model: ir.Model, manifest: Manifest) -> None:
    """Only a mask that is causal for prompts and for single tokens, and for nothing else, is replaced."""
    graph = model.graph
    inputs = required_inputs(graph)
    nodes = nodes_of(graph, "MultiHeadAttention")
    biases = {input_at(node, _BIAS_INPUT) for node in nodes}
    bias = biases.pop() if len(biases) == 1 else None
    mask = inputs.get(manifest.names.mask)
    if bias is None or mask is None:
        return
    tokens = inputs.get(manifest.names.ids) or inputs[manifest.names.embeds]
    context = position_limit(graph, manifest)
    try:
        probe = _MaskProbe(model, manifest, tokens, mask, bias)
    except Mismatch:
        return
    fitting = (0, 1), (0, min(context, _PROMPT)), (3, 1), (context - 1, 1)
    if not all(probe.is_causal(*sizes) for sizes in fitting) or probe.is_causal(3, 4):
        return

    new = Writer(graph, "genloop.causal_mask", nodes[0])
    zero = new.constant(np.int64(0))
    one = new.constant(np.int64(1))
    total, count = (new.op("Gather", new.op("Shape", value), one) for value in (mask, tokens))
    queries = new.op("Reshape", new.op("Range", new.op("Sub", total, count), total, one), new.integers(1, 1, -1, 1))
    is_later = new.op("Greater", new.op("Range", zero, total, one), queries)
    dtype = (inputs[manifest.names.cache[0][0]].dtype or ir.DataType.FLOAT).numpy()
    hidden, seen = (new.constant(np.array(score, dtype)) for score in (-np.inf, 0))
    batch = new.op("Slice", new.op("Shape", mask), new.integers(0), new.integers(1))
    shape = new.op("Concat", batch, new.integers(attribute(nodes[0], "num_heads"), 1, 1), axis=0)
    # [batch, heads, tokens, total]. It hides no padding, since genloop runs such a graph's rows one by one.
    causal = new.op("Expand", new.op("Where", is_later, hidden, seen), shape)
    for node in nodes:
        node.replace_input_with(_BIAS_INPUT, causal)
    remove_dead_nodes(graph)


class _MaskProbe:
    """Computes `bias` from the padding mask, and from the shapes of the tokens and the pasts."""

    def __init__(self, model: ir.Model, manifest: Manifest, tokens: ir.Value, mask: ir.Value, bias: ir.Value) -> None:
        self._manifest = manifest
        self._tokens = tokens
        pasts = dict(manifest.names.cache)
        shapes = {
            node.outputs[0]: source
            for node in nodes_of(model.graph, "Shape")
            if (source := node.inputs[0]) and (source is tokens or source.name in pasts) and not node.attributes
        }
        self._sources = {shape.name or "": source for shape, source in shapes.items()}
        part = cut_out(model.graph, [mask, *shapes], [bias])
        for value in part.inputs:
            value.type = ir.TensorType(ir.DataType.INT64)
            value.shape = None
        self._probe = Probe(part, model)

    def is_causal(self, past: int, tokens: int) -> bool:
        """Whether that many new tokens, after that many earlier ones, get a plain causal mask."""
        manifest = self._manifest
        widths = [size if isinstance(size, int) else 1 for size in list(self._tokens.shape or ())[2:]]  # of embeddings
        feeds = {manifest.names.mask: np.ones((1, past + tokens), np.int64)}
        for name, source in self._sources.items():
            shape = [1, tokens, *widths] if source is self._tokens else [1, manifest.kv_heads, past, manifest.head_dim]
            feeds[name] = np.array(shape, np.int64)
        try:
            (bias,) = self._probe.run(feeds).values()
        except Mismatch:
            return False
        is_later = np.arange(past + tokens) > np.arange(past, past + tokens)[:, None]
        return bias.shape[-2:] == is_later.shape and bool(np.where(is_later, bias <= _HIDDEN, bias == 0).all())
