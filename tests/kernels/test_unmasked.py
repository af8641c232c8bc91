"""An encoder's attention, and a decoder's attention to it."""

import numpy as np
import onnx_ir as ir
import pytest

from genloop.graph.native.steps import Unmasked, put_step
from tests.support.native import add_node, assert_close, constant, dense, new_graph, open_session, random

HEADS = 3


def by_head(x):
    return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2).copy()


def expected(q, k, v, scale=None):
    """The keys and values are [batch, heads, frames, dim]."""
    scores = by_head(q).astype(float) @ k.swapaxes(2, 3) * (scale or k.shape[-1] ** -0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(q.shape)


@pytest.fixture
def attention(tmp_path_factory, library):
    def open_step(rounded=False, threads=2):
        graph, *inputs = new_graph("q", "k", "v")
        node = put_step(graph, Unmasked(HEADS, rounded, 0.0), inputs, add_node(graph, "Identity", inputs[:1]))
        session, _ = open_session(graph, node.outputs, tmp_path_factory.mktemp("m"), library, threads)
        return lambda *qkv: session.run(None, dict(zip("qkv", map(np.ascontiguousarray, qkv), strict=True)))[0]

    return open_step


@pytest.mark.parametrize(("tokens", "frames", "dim"), [(1, 1, 1), (53, 300, 64), (7, 128, 72), (6, 129, 128)])
@pytest.mark.parametrize("rounded", [False, True])
def test_an_encoders_equals_numpy_with_the_same_bits_however_it_is_fed(rounded, tokens, frames, dim, attention):
    q, k, v = (random(2, count, HEADS * dim, seed=seed) for seed, count in enumerate((tokens, frames, frames)))
    got = attention(rounded, threads=1)(2 * q, k, v)
    np.testing.assert_allclose(got, expected(2 * q, by_head(k), by_head(v)), rtol=0, atol=2e-3 if rounded else 1e-5)
    np.testing.assert_array_equal(attention(rounded, threads=3)(2 * q[1:, -2:], k[1:], v[1:]), got[1:, -2:])


@pytest.mark.parametrize("size", [0, 1e-3, -1, 1e4])
def test_rounded_dots_do_not_overflow(size, attention):
    """Equal rows give the longest dots that there can be, and a lone feature the largest integers."""
    for row in (np.ones(128), np.eye(128)[5]):
        x = np.tile(np.float32(size * row), (1, 256, HEADS))
        np.testing.assert_allclose(attention(rounded=True)(x[:, :1], x, x), x[:, :1], rtol=3e-4)


@pytest.mark.parametrize(("frames", "dim"), [(1, 16), (32, 128), (75, 80), (301, 64)])
@pytest.mark.parametrize("items", [1, 2])
def test_cross_attention_equals_numpy_with_the_same_bits_however_it_is_fed(items, frames, dim, attention):
    q, (k, v) = 2 * random(2, 19, HEADS * dim), random(2, items, HEADS, frames, dim, seed=2)
    got, run = attention(threads=1)(q, k, v), attention(threads=3)
    np.testing.assert_allclose(got, expected(q, k, v), rtol=0, atol=1e-5, equal_nan=False)
    for count in (1, 2, 17):
        np.testing.assert_array_equal(run(q[:1, -count:], k[:1], v[:1]), got[:1, -count:])


@pytest.mark.parametrize("kind", ["float", "rounded", "cross"])
def test_a_nan_reaches_the_outputs_that_depend_on_it(kind, attention):
    run = attention(kind == "rounded")
    for spoilt in range(3):
        q, k, v = qkv = random(3, 1, 140, HEADS * 16)
        qkv[spoilt, 0, 131, 3] = np.nan
        got = run(q, by_head(k), by_head(v)) if kind == "cross" else run(q, k, v)
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected(q, by_head(k), by_head(v))))


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 2, 48), (1, 5, 48), (1, 4, 48)],
        [(1, 2, 48), (1, 5, 24), (1, 5, 24)],
        [(2, 2, 48), (1, 5, 48), (1, 5, 48)],
        [(1, 2, 48), (1, 0, 48), (1, 0, 48)],
        [(1, 2, 47)] * 3,
        [(2, 48)] * 3,
        [(1, 2, 3 * 144)] * 3,
        [(1, 2, 48), (1, 2, 5, 16), (1, 2, 5, 16)],
        [(1, 2, 48), (2, 3, 5, 16), (2, 3, 5, 16)],
        [(1, 2, 48), (1, 3, 5, 32), (1, 3, 5, 32)],
        [(1, 2, 24), (1, 3, 5, 8), (1, 3, 5, 8)],
    ],
)
def test_shapes_that_do_not_fit_are_an_error(shapes, attention):
    with pytest.raises(Exception, match="step 0 of a genloop chain"):
        attention()(*(np.zeros(shape, np.float32) for shape in shapes))


def multi_head(graph, inputs, **attributes):
    return add_node(graph, "MultiHeadAttention", inputs, {"num_heads": HEADS, **attributes}, "com.microsoft")


def test_self_and_cross_attention_join_their_chain(tmp_path, library):
    (graph, x, k, v), weights = new_graph("x", "k", "v"), random(4, 48, 48) / 7
    k.shape = v.shape = ir.Shape([1, HEADS, "frames", 16])
    qkv = [dense(graph, x, weight) for weight in weights[:3]]
    qkv[2] = add_node(graph, "Add", [qkv[2], constant(graph, weights[3, 0])])
    inner = add_node(graph, "Add", [x, dense(graph, multi_head(graph, qkv, scale=0.4), weights[3])])
    y = multi_head(graph, [dense(graph, inner, weights[0]), k, v])
    session, operators = open_session(graph, [y], tmp_path, library)
    assert operators == ["Chain"]
    assert len(graph[0].attributes["steps"].value) == 5 * 20  # one product for q, k and v, and no sum of its own

    x, (k, v) = random(1, 9, 48, seed=2), random(2, 1, HEADS, 40, 16, seed=3)
    q, own_k, own_v = x.astype(float) @ weights[:3, None]
    inner = x + expected(q, by_head(own_k), by_head(own_v + weights[3, 0]), 0.4) @ weights[3]
    assert_close(session.run(None, {"x": x, "k": k, "v": v})[0], expected(inner @ weights[0], k, v))


@pytest.mark.parametrize("difference", ["causal", "mask", "bias"])
def test_other_multi_head_attention_stays_stock(difference, tmp_path, library):
    graph, x = new_graph("x")
    inputs = [dense(graph, x, weight) for weight in random(3, 48, 48)]
    inputs += {"mask": [None, constant(graph, np.int32([1]))], "bias": [constant(graph, random(144))]}.get(
        difference, []
    )
    y = multi_head(graph, inputs, unidirectional=int(difference == "causal"))
    assert open_session(graph, [y], tmp_path, library)[1] == ["Chain", "MultiHeadAttention"]
