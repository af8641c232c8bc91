"""Repairs two constants that onnxruntime-genai's builder writes otherwise than transformers."""

import math
import re

import numpy as np
import onnx_ir as ir

from genloop.graph.analysis import is_from_builder
from genloop.graph.nodes import attribute, constant, given, nodes_of
from genloop.graph.surgery import remove_dead_nodes, substitute, writer_at
from genloop.manifest import Manifest

_EMBEDDING_SCALE = "/model/embed_tokens/Mul"
_L2_NORM = re.compile(r"/model/layers\.\d+/linear_attn/[qk]_l2norm/LpNormalization")
_L2_EPSILON = 1e-6


def repair_embedding_scale(model: ir.Model, manifest: Manifest) -> bool:
    """Gemma multiplies its embeddings by the root of their width, which the builder rounds to two decimals."""
    if not manifest.family.startswith("gemma") or not is_from_builder(model):
        return False
    node = next((node for node in nodes_of(model.graph, "Mul") if node.name == _EMBEDDING_SCALE), None)
    tensor = constant(node.inputs[1]) if node else None
    if node is None or tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size != 1:
        return False
    root = math.sqrt(_width(node.outputs[0]))
    written = tensor.numpy()
    if written != np.float32(round(root, 2)) or written == np.float32(root):
        return False
    node.replace_input_with(1, writer_at(node, "scale").constant(np.full_like(written, root)))
    remove_dead_nodes(model.graph)
    return True


def repair_l2_norms(model: ir.Model) -> bool:
    """Linear attention divides its queries and keys by `sqrt(sum(x * x) + epsilon)`. The builder has no epsilon.

    That is an RMS norm, with `epsilon / width` and a gain of `width ** -0.5`.
    """
    if not is_from_builder(model):
        return False
    nodes = list(filter(_is_l2_norm, nodes_of(model.graph, "LpNormalization")))
    for node in nodes:
        old = node.outputs[0]
        assert old.dtype is not None
        width = _width(old)
        writer = writer_at(node, "epsilon")
        gain = writer.constant(np.full(width, width**-0.5).astype(old.dtype.numpy()))
        settings = {"epsilon": _L2_EPSILON / width, "axis": -1, "stash_type": 1}
        new = writer.op("SimplifiedLayerNormalization", given(node)[0], gain, **settings)
        new.type = old.type
        new.shape = old.shape
        substitute(old, new)
        model.graph.remove(node, safe=True)
    return bool(nodes)


def _is_l2_norm(node: ir.Node) -> bool:
    return (
        _L2_NORM.fullmatch(node.name or "") is not None
        and attribute(node, "p", 2) == 2
        and attribute(node, "axis", -1) == -1
        and node.outputs[0].dtype is not None
        and _width(node.outputs[0]) > 0
    )


def _width(value: ir.Value) -> int:
    """The declared size of the last axis, or 0."""
    size = value.shape[-1] if value.shape else None
    return size if isinstance(size, int) else 0
