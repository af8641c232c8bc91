import numpy as np
import pytest

from tests.support.native import Weights, add_node, assert_close, constant, new_graph, open_session, random


def product(weights, folder, library, **options):
    graph, x = new_graph("x")
    session, operators = open_session(graph, [weights.node(graph, x)], folder, library, **options)
    return (lambda x: session.run(None, {"x": x})[0]), operators


@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
@pytest.mark.parametrize("block", [16, 32, 64, 256])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_format_equals_numpy_for_every_number_of_rows(bits, block, zero_points, tmp_path, library):
    weights = Weights(200, 77, bits, block, zero_points, bias=block == 64)
    run, operators = product(weights, tmp_path, library)
    assert operators == ["Chain"]
    x = random(1, 101, 200)
    whole = run(x)
    assert_close(whole, weights.apply(x))
    for rows in [*range(1, 20), 24, 25, 33, 63, 64]:
        np.testing.assert_array_equal(run(x[:, -rows:]), whole[:, -rows:])


@pytest.mark.parametrize(("inputs", "columns"), [(1, 1), (31, 15), (32, 16), (33, 17), (64, 33), (96, 4100), (3000, 8)])
def test_any_shape(inputs, columns, tmp_path, library):
    weights, x = Weights(inputs, columns, bias=True), random(2, 3, inputs)
    assert_close(product(weights, tmp_path, library)[0](x), weights.apply(x))


@pytest.mark.parametrize("inputs", [21824, 21856])
def test_a_long_row_alone_has_the_bits_that_it_has_among_others(inputs, tmp_path, library):
    """The first is the longest that each worker quantizes for itself."""
    weights, x = Weights(inputs, 20), random(1, 9, inputs)
    run, _ = product(weights, tmp_path, library)
    assert_close(run(x), weights.apply(x))
    np.testing.assert_array_equal(run(x[:, :1]), run(x)[:, :1])


@pytest.mark.parametrize(("inputs", "columns"), [(1, 1), (33, 17), (64, 32), (500, 2100)])
def test_float_weights(inputs, columns, tmp_path, library):
    (graph, x), weight, rows = new_graph("x"), random(inputs, columns, seed=2), random(1, 140, inputs)
    session, operators = open_session(
        graph, [add_node(graph, "MatMul", [x, constant(graph, weight)])], tmp_path, library
    )
    whole = session.run(None, {"x": rows})[0]
    assert operators == ["Chain"]
    assert_close(whole, rows.astype(float) @ weight)
    for count in range(1, 19):
        np.testing.assert_array_equal(session.run(None, {"x": rows[:, :count]})[0], whole[:, :count])


@pytest.mark.parametrize(("block", "zero_points"), [(16, None), (32, None), (64, "packed")])
def test_an_encoder_narrows_its_activations_where_that_is_faster(block, zero_points, tmp_path, library):
    weights, x = Weights(900, 37, 8, block, zero_points), random(1, 140, 900)
    run, _ = product(weights, tmp_path, library, encoder=True)
    whole = run(x)
    assert_close(whole, weights.apply(x, narrow=library.instruction_set == "avx2"))
    for rows in range(1, 7):
        np.testing.assert_array_equal(run(x[:, -rows:]), whole[:, -rows:])


@pytest.mark.parametrize(("bits", "encoder"), [(4, False), (4, True), (8, False), (8, True)])
def test_extreme_codes_do_not_overflow(bits, encoder, tmp_path, library):
    weights = Weights(32, 4, bits)
    pattern = np.tile([1, 1, 0, 0], 8)  # the two halves of a lane's sum pull apart
    weights.codes[:, 0] = np.array([0 * pattern, 0 * pattern + 1, pattern, 1 - pattern]) * (2**bits - 1)
    signs = 2 * pattern - 1
    x = np.array([[np.ones(32), -np.ones(32), signs, -signs]], np.float32)
    narrow = encoder and bits == 8 and library.instruction_set == "avx2"
    assert_close(product(weights, tmp_path, library, encoder=encoder)[0](x), weights.apply(x, narrow))


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_scales_outside_the_range_of_float16(scale, tmp_path, library):
    weights, x = Weights(64, 16, scale=scale), random(1, 2, 64)
    assert_close(product(weights, tmp_path, library)[0](x), weights.apply(x))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_bad_activation_spoils_its_own_row_visibly(poison, tmp_path, library):
    weights = Weights(64, 16)
    run, _ = product(weights, tmp_path, library)
    for column in range(64):
        x = random(1, 3, 64)
        x[0, 0], x[0, 1, column] = 0, poison
        y = run(x)[0]
        assert (y[0] == 0).all()
        assert np.isnan(y[1]).all()
        assert_close(y[2], weights.apply(x[0, 2]))


def test_threads_do_not_change_a_bit(tmp_path_factory, library):
    weights, x = Weights(256, 700), random(1, 130, 256)
    runs = [product(weights, tmp_path_factory.mktemp("m"), library, threads=n)[0] for n in (1, 2, 7)]
    for run in runs * 3:
        np.testing.assert_array_equal(run(x), runs[0](x))


def test_a_format_that_is_not_covered_stays_stock(tmp_path, library):
    graph, x = new_graph("x")
    weights = Weights(64, 16)
    y = weights.node(graph, x)
    y.producer().replace_input_with(4, constant(graph, np.arange(64, dtype=np.int32) // 32))  # reordered groups
    session, operators = open_session(graph, [y], tmp_path, library)
    assert operators == ["MatMulNBits"]
    assert session.run(None, {"x": random(1, 1, 64)})[0].shape == (1, 1, 16)


def feed_forward(graph, x, residual, parts, gain):
    first, gate, up, down = parts
    norm = ("SkipSimplifiedLayerNormalization", [residual, first.node(graph, x), constant(graph, gain)])
    normal, _, _, total = add_node(graph, *norm, {"epsilon": 1e-5}, "com.microsoft", outputs=4)
    gated = gate.node(graph, normal)
    active = add_node(graph, "Mul", [gated, add_node(graph, "Sigmoid", [gated])])
    inner = add_node(graph, "Mul", [active, up.node(graph, normal)])
    return gated, add_node(graph, "Identity", [total]), inner, down.node(graph, inner)


@pytest.mark.parametrize("gate_is_read_elsewhere", [False, True])
def test_residual_norm_and_swiglu(gate_is_read_elsewhere, tmp_path, library):
    parts = [
        Weights(64, 40),
        Weights(40, 75, bias=True, seed=1),
        Weights(40, 75, zero_points="packed", seed=2),
        Weights(75, 40, 8),
    ]
    x, residual, gain = random(1, 9, 64), random(1, 9, 40, seed=2), random(40, seed=3)
    graph, *inputs = new_graph("x", "residual")
    gated, *outputs = feed_forward(graph, *inputs, parts, gain)
    session, operators = open_session(graph, outputs + [gated] * gate_is_read_elsewhere, tmp_path, library)
    assert ("Sigmoid" in operators) == gate_is_read_elsewhere
    assert not {"MatMulNBits", "SkipSimplifiedLayerNormalization"} & set(operators)

    total, inner, y = session.run(None, {"x": x, "residual": residual})[:3]
    assert_close(total, residual + parts[0].apply(x))
    norm = (np.square(total, dtype=float).mean(-1, keepdims=True) + 1e-5) ** -0.5
    gate = (parts[1].apply(total * gain) - parts[1].bias) * norm + parts[1].bias
    assert_close(inner, gate / (1 + np.exp(-gate)) * parts[2].apply(total * gain) * norm)
    assert_close(y, parts[3].apply(inner))
