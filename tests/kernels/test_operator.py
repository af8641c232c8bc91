"""A Chain node checks what it is given, and returns an error where it might have crashed."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from tests.support.native import Weights, add_node, assert_close, constant, new_graph, open_session, random

X = np.ones((1, 2, 64), np.float32)


def session(folder, library, attribute=None, change=None):
    def tamper(graph):
        if attribute:
            graph[0].attributes[attribute] = ir.AttrInt64s(
                attribute, change(list(graph[0].attributes[attribute].value))
            )

    graph, x = new_graph("x")
    return open_session(graph, [Weights(64, 16, bias=True).node(graph, x)], folder, library, tamper=tamper)[0]


@pytest.mark.parametrize("shape", [(1, 2, 63), (1, 0, 63), (1, 2, 0), (), (1,) * 8 + (64,)])
def test_an_input_of_the_wrong_shape(shape, tmp_path, library):
    with pytest.raises(Exception, match="not as wide as the weights|more than eight axes"):
        session(tmp_path, library).run(None, {"x": np.zeros(shape, np.float32)})


@pytest.mark.parametrize("shape", [(64,), (1, 0, 64), (0, 64), (2, 1, 3, 1, 2, 64)])
def test_an_input_of_any_rank_or_without_rows(shape, tmp_path, library):
    x = random(*shape)
    y = session(tmp_path, library).run(None, {"x": x})[0]
    assert y.shape == (*shape[:-1], 16)
    if x.size:
        assert_close(y, Weights(64, 16, bias=True).apply(x))


INTEGER_WORDS = {"linear": [*range(14), 16, 17], "attention": range(7), "norm": range(7)}


@pytest.mark.parametrize(("step", "words"), list(enumerate(INTEGER_WORDS.values())), ids=INTEGER_WORDS)
def test_a_step_with_any_word_out_of_range(step, words, tmp_path, library):
    for word, value in itertools.product(words, (-7, 2**20, 2**62)):
        graph, x = new_graph("x")
        qkv = [Weights(64, 16, bias=True).node(graph, x) for _ in range(3)]
        y = add_node(graph, "MultiHeadAttention", qkv, {"num_heads": 2}, "com.microsoft")
        y = add_node(graph, "LayerNormalization", [y, constant(graph, random(16))])

        def tamper(graph, at=20 * step + word, value=value):
            words = list(graph[0].attributes["steps"].value)
            graph[0].attributes["steps"] = ir.AttrInt64s("steps", [*words[:at], value, *words[at + 1 :]])

        broken, _ = open_session(graph, [y], tmp_path, library, threads=1, tamper=tamper)
        with pytest.raises(Exception, match=f"step {step} of a genloop chain"):
            broken.run(None, {"x": X})
        del broken  # it has the folder's files open


@pytest.mark.parametrize(
    ("attribute", "change", "message"),
    [
        ("steps", lambda words: words[:-1], "cut short"),
        ("layout", lambda layout: [4, layout[1]], "another instruction set"),
        ("layout", lambda layout: [layout[0], 10**6], "registers"),
        ("layout", lambda layout: [layout[0], 1], "registers"),
    ],
)
def test_a_malformed_node(attribute, change, message, tmp_path, library):
    with pytest.raises(Exception, match=message):
        session(tmp_path, library, attribute, change).run(None, {"x": X})
