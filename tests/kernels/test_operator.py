"""A Chain node checks what it is given, and returns an error where it might have crashed."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.support.native import Weights, new_graph, open_session

X = np.ones((1, 2, 64), np.float32)


def session(folder, library, attribute=None, change=None):
    def tamper(graph):
        if attribute:
            graph[0].attributes[attribute] = ir.AttrInt64s(
                attribute, change(list(graph[0].attributes[attribute].value))
            )

    graph, x = new_graph("x")
    return open_session(graph, [Weights(64, 16, bias=True).node(graph, x)], folder, library, tamper=tamper)[0]


@pytest.mark.parametrize("shape", [(1, 2, 63), (1, 0, 64), (), (1, 1, 1, 1, 64)])
def test_an_input_of_the_wrong_shape(shape, tmp_path, library):
    with pytest.raises(Exception, match="not as wide as the weights|more than four axes"):
        session(tmp_path, library).run(None, {"x": np.zeros(shape, np.float32)})


@pytest.mark.parametrize("word", range(13))
def test_a_step_with_any_word_out_of_range(word, tmp_path_factory, library):
    for value in (-7, 2**20, 2**62):
        broken = session(
            tmp_path_factory.mktemp("m"), library, "steps", lambda w, v=value: [*w[:word], v, *w[word + 1 :]]
        )
        with pytest.raises(Exception, match="step 0 of a genloop chain"):
            broken.run(None, {"x": X})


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
