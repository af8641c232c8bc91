"""What stands around a matmul becomes part of its chain, and still computes the same."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from tests.support.native import (
    Weights,
    add_node,
    assert_close,
    constant,
    dense,
    new_graph,
    normalized,
    open_session,
    random,
)

CONTRIB = "com.microsoft"
X, A, B, BIAS = random(2, 7, 45), random(45, 77, seed=2) / 3, random(45, 77, seed=3), random(77, seed=4)
GAIN, SHIFT, SQUARE = random(45, seed=5), random(45, seed=6), random(45, 45, seed=7)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = [
    ("Gelu", "", {}, False, gelu),
    ("Gelu", "", {"approximate": "tanh"}, False, tanh_gelu),
    ("Gelu", CONTRIB, {}, False, gelu),
    ("BiasGelu", CONTRIB, {}, True, gelu),
    ("FastGelu", CONTRIB, {}, False, tanh_gelu),
    ("FastGelu", CONTRIB, {}, True, tanh_gelu),
    ("QuickGelu", CONTRIB, {}, False, lambda x: x * (1 + np.tanh(0.851 * x)) / 2),
    ("QuickGelu", CONTRIB, {"alpha": 1.0}, False, lambda x: x * (1 + np.tanh(x / 2)) / 2),
    ("Relu", "", {}, False, lambda x: np.maximum(x, 0)),
]


@pytest.fixture
def run(tmp_path, library):
    """Returns the outputs, and checks which operators are left."""

    def run(graph, outputs, feeds, operators=("Chain",)):
        session, left = open_session(graph, outputs, tmp_path, library)
        assert sorted(left) == sorted(operators)
        return session.run(None, feeds)

    return run


@pytest.mark.parametrize("bits", [4, 8])
def test_a_factor_goes_into_the_weights(bits, run):
    weights = Weights(45, 77, bits, zero_points="packed", bias=True)
    graph, x = new_graph("x")
    biased = add_node(graph, "Add", [dense(graph, x, A), constant(graph, BIAS)])
    scaled = add_node(graph, "Mul", [constant(graph, np.float32(-0.263)), biased])
    divided = add_node(graph, "Div", [weights.node(graph, x), constant(graph, np.float32([4]))])
    got = run(graph, [scaled, divided], {"x": X})
    assert_close(got[0], (X.astype(float) @ A + BIAS) * -0.263)
    assert_close(got[1], weights.apply(X) / 4)


@pytest.mark.parametrize("factor", [np.full((1, 1, 1, 1), 2, np.float32), BIAS, np.float32(0)])
def test_a_factor_that_stays_a_node(factor, run):
    graph, x = new_graph("x")
    scaled = add_node(graph, "Mul", [dense(graph, x, A), constant(graph, factor)])
    assert_close(run(graph, [scaled], {"x": X}, ["Chain", "Mul"])[0], X.astype(float) @ A * factor)


@pytest.mark.parametrize(("kind", "domain", "attributes", "biased", "function"), ACTIVATIONS)
def test_activations_plain_and_gated(kind, domain, attributes, biased, function, run):
    def activated(x, weight, bias):
        return add_node(graph, kind, [dense(graph, x, weight), *[constant(graph, bias)] * biased], attributes, domain)

    graph, x, line = new_graph("x", "line")
    gated = add_node(graph, "Mul", [dense(graph, x, B), activated(x, A, BIAS)])
    points = np.float32([*np.linspace(-12, 12, 4001), -1e4, 1e4, -1e20, 1e20, np.nan])[:, None]
    alone = activated(line, np.ones((1, 1), np.float32), np.zeros(1, np.float32))
    got = run(graph, [activated(x, A, BIAS), gated, alone], {"x": X, "line": points})
    want = function(X.astype(float) @ A + BIAS * biased)
    assert_close(got[0], want)
    assert_close(got[1], want * (X.astype(float) @ B))
    np.testing.assert_allclose(got[2], function(points.astype(float)), rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize("cut", ["sizes", "even", "slices"])
def test_a_fused_gate_and_up(cut, run):
    (graph, x), weights = new_graph("x"), Weights(45, 154, zero_points="packed", bias=True, scale=0.1)
    both = weights.node(graph, x)

    def integers(*values):
        return constant(graph, np.array(values, np.int64))

    if cut == "slices":
        bounds = (0, -77), (77, 2**62)
        up, gate = (add_node(graph, "Slice", [both, integers(a), integers(b), integers(-1)]) for a, b in bounds)
    elif cut == "sizes":
        up, gate = add_node(graph, "Split", [both, integers(77, 77)], {"axis": -1}, outputs=2)
    else:
        up, gate = add_node(graph, "Split", [both], {"axis": -1, "num_outputs": 2}, outputs=2)
    (got,) = run(graph, [add_node(graph, "Mul", [add_node(graph, "Gelu", [gate]), up])], {"x": X})
    up, gate = np.split(weights.apply(X), 2, -1)
    assert_close(got, gelu(gate) * up)


def test_a_split_along_another_axis_stays_stock(run):
    graph, x = new_graph("x")
    halves = add_node(graph, "Split", [dense(graph, x, SQUARE[:, :44])], {"num_outputs": 2}, outputs=2)
    assert_close(np.concatenate(run(graph, halves, {"x": X}, ["Chain", "Split"])), X.astype(float) @ SQUARE[:, :44])


@pytest.mark.parametrize("shown", [False, True])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("shift", [None, SHIFT], ids=["rms", "layer"])
def test_a_norm_before_a_product(shift, skips, shown, run):
    graph, x = new_graph("x")
    kind = "LayerNormalization" if shift is not None else "SimplifiedLayerNormalization"
    weights = [constant(graph, array) for array in (GAIN, shift) if array is not None]
    rows = X + 30  # a mean far from zero must not cost the variance its digits
    if skips:
        inputs = [dense(graph, x, SQUARE), x, *weights, constant(graph, BIAS[:45])]
        normal, _, _, total = add_node(graph, f"Skip{kind}", inputs, {"epsilon": 0.25}, CONTRIB, outputs=4)
    else:
        normal = add_node(graph, kind, [x, *weights], {"epsilon": 0.25})
    got = run(graph, [dense(graph, normal, A), *[normal] * shown, *([total] if skips else [])], {"x": rows})
    if skips:
        assert_close(got[-1], rows.astype(float) @ SQUARE + BIAS[:45] + rows)
    want = normalized(got[-1] if skips else rows, GAIN, shift, 0.25)
    assert_close(got[0], want @ A)
    if shown:
        assert_close(got[1], want)


def test_a_layer_norm_gives_the_same_bits_within_a_quantized_product(run):
    (graph, x), weights = new_graph("x"), Weights(45, 77, 8)
    inner, shown = (
        add_node(graph, "LayerNormalization", [x, constant(graph, GAIN), constant(graph, SHIFT)]) for _ in range(2)
    )
    folded, apart, normal = run(graph, [weights.node(graph, inner), weights.node(graph, shown), shown], {"x": X})
    assert_close(normal, normalized(X, GAIN, SHIFT))
    assert_close(apart, weights.apply(normal))
    np.testing.assert_array_equal(folded, apart)


def test_a_norm_after_a_product_and_plain_sums(run):
    graph, x = new_graph("x")
    after = add_node(graph, "SimplifiedLayerNormalization", [dense(graph, x, SQUARE), constant(graph, GAIN)])
    first = add_node(graph, "Add", [after, x])
    update = dense(graph, first, SQUARE)
    second = add_node(graph, "Add", [add_node(graph, "Add", [first, update]), update])
    want = normalized(X.astype(float) @ SQUARE, GAIN) + X
    assert_close(run(graph, [second], {"x": X})[0], want + 2 * want @ SQUARE)


def test_a_sum_that_may_broadcast_stays_stock(run):
    graph, x, z = new_graph("x", "z")
    y = add_node(graph, "Add", [dense(graph, x, A), dense(graph, z, B)])
    (got,) = run(graph, [y], {"x": X[:, :1], "z": X[:1, :2]}, ["Chain", "Add"])
    assert_close(got, X[:, :1].astype(float) @ A + X[:1, :2].astype(float) @ B)


def test_a_norm_over_several_axes_stays_stock(run):
    graph, x = new_graph("x")
    x.shape = ir.Shape(X.shape)
    gain = np.tile(GAIN, (7, 1))
    y = dense(graph, add_node(graph, "LayerNormalization", [x, constant(graph, gain)], {"axis": 1}), A)
    (got,) = run(graph, [y], {"x": X}, ["LayerNormalization", "Chain"])
    assert_close(got, normalized(X.reshape(2, -1), gain.ravel(), 0).reshape(X.shape) @ A)


def test_stock_nodes_between_steps(run):
    """As an adapter puts them: a product with weights that are inputs, added before the activation."""
    graph, x, adapter = new_graph("x", "adapter")
    normal = add_node(graph, "SimplifiedLayerNormalization", [x, constant(graph, GAIN)])
    adapted = add_node(graph, "Add", [dense(graph, normal, A), add_node(graph, "MatMul", [normal, adapter])])
    side = add_node(graph, "Neg", [dense(graph, normal, B)])
    y = add_node(graph, "Add", [x, dense(graph, add_node(graph, "Gelu", [adapted]), A.T.copy())])
    left = ["Chain", "MatMul", "Add", "Neg", "Gelu", "Chain", "Add"]
    got = run(graph, [y, side], {"x": X, "adapter": B}, left)
    assert_close(got[0], X + gelu(normalized(X, GAIN) @ (A.astype(float) + B)) @ A.T)
    assert_close(got[1], -normalized(X, GAIN) @ B)
