"""Graphs that take three positions for each token."""

import functools

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.graph.nodes import nodes_of
from tests.support import kinds
from tests.support.helpers import assert_close, some_tokens
from tests.support.kinds import DIM, HEADS, KV_HEADS, op
from tests.support.plain import PlainModel


def multimodal_rope(graph, layout=1, shifted=False):
    positions = kinds.add_input(graph, "position_ids", ir.DataType.INT64, 3, "batch_size", "sequence_length")
    if shifted:
        positions = op(graph, "Add", positions, np.arange(3).reshape(3, 1, 1))
    rope = {"domain": "com.microsoft", "mrope_section": [3, 3, 2], "mrope_layout": layout}
    for node in nodes_of(graph, "GroupQueryAttention"):
        packed, first = node.inputs[0], 0
        for index, heads in enumerate([HEADS, KV_HEADS, KV_HEADS]):
            part = op(graph, "Slice", packed, [first], [first + heads * DIM], [2])
            if index < 2:
                part = op(graph, "MRotaryEmbedding", part, positions, *node.inputs[7:9], num_heads=heads, **rope)
            node.replace_input_with(index, part)
            first += heads * DIM
        node.resize_inputs(7)
        del node.attributes["do_rotary"]


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("layout", [0, 1])
def test_text_has_the_same_position_on_each_axis(folder, tmp_path, layout, kernels):
    path = kinds.edited(folder, tmp_path, functools.partial(multimodal_rope, layout=layout))
    model = genloop.load(path, device="cpu", kernels=kernels)
    tokens = some_tokens(30)
    sequences = [model.sequence(tokens[:length]) for length in (9, 29)]
    model.logits(sequences)
    for sequence in sequences:
        sequence.append(tokens[len(sequence)])
    assert_close(model.logits(sequences), PlainModel(path).logits(tokens)[[9, 29]])


def test_positions_that_are_read_otherwise_are_refused(folder, tmp_path):
    path = kinds.edited(folder, tmp_path, functools.partial(multimodal_rope, shifted=True))
    with pytest.raises(genloop.ModelError, match="several positions for each token"):
        genloop.load(path, device="cpu")
