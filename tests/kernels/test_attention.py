from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import pytest

from genloop.graph.native.steps import Attention, Norm, put_step
from genloop.graph.surgery import add_input
from genloop.manifest import CACHE, PLACES, TABLES
from tests.support.native import add_node, constant, new_graph, normalized, open_session, random

CAPACITY = 400
BLOCK = 32
WIDTH = 13  # of the tables


@dataclass
class Case:
    heads: int = 6
    kv_heads: int = 2
    dim: int = 32
    pairs: int = 16
    interleaved: bool = False
    window: int = 0
    joined: bool = True
    bits: int = 32  # of the cache
    norms: bool = False

    def gains(self):
        return [1 + random(self.dim, seed=seed) / 4 for seed in (1, 2)] if self.norms else []

    def tokens(self, count, seed=0):
        return (
            np.random.default_rng(seed)
            .normal(size=(count, (self.heads + 2 * self.kv_heads) * self.dim))
            .astype(np.float32)
        )

    def split(self, qkv):
        return np.split(qkv, np.cumsum([self.heads, self.kv_heads]) * self.dim, axis=-1)

    def tables(self):
        angles = np.outer(np.arange(CAPACITY), 100.0 ** -(np.arange(self.pairs) / max(self.pairs, 1)))
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def rotate(self, x):
        cos, sin = (table[: len(x), None] for table in self.tables())
        first = np.arange(self.pairs) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else self.pairs)
        y = x.copy()
        y[..., first], y[..., second] = (
            x[..., first] * cos - x[..., second] * sin,
            x[..., second] * cos + x[..., first] * sin,
        )
        return y

    def expected(self, qkv):
        q, k, v = (part.reshape(len(qkv), -1, self.dim) for part in self.split(qkv))
        if self.norms:
            q, k = map(normalized, (q, k), self.gains())
        k, v = (np.repeat(x.astype(float), self.heads // self.kv_heads, 1) for x in (self.rotate(k), v))
        scores = np.einsum("qhd,khd->hqk", self.rotate(q), k, optimize=True) * 0.3
        distance = np.subtract.outer(np.arange(len(qkv)), np.arange(len(qkv)))
        scores[:, (distance < 0) | (distance >= (self.window or CAPACITY))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v, optimize=True).reshape(
            len(qkv), -1
        )

    def open(self, folder, library, threads=2):
        """A function (tokens, places) -> outputs, over three tables of shuffled blocks that start as NaN."""
        names = ["qkv"] if self.joined else ["q", "k", "v"]
        graph, *inputs = new_graph(*names)
        tables = [constant(graph, table) if self.pairs else None for table in self.tables()]
        norms = [Norm(gain, None, 1e-5) for gain in self.gains()]
        step = Attention(self.heads, self.kv_heads, self.window, self.interleaved, self.dim, 1, 0.3, *norms)
        node = put_step(graph, step, [*inputs, None, None][:3] + tables, add_node(graph, "Identity", inputs[:1]))
        add_input(graph, PLACES, ir.DataType.INT64, "tokens", "two")
        add_input(graph, TABLES, ir.DataType.INT64, "rows", "width")
        add_input(graph, CACHE, ir.DataType.UINT8, "blocks", "heads", "block", "bytes")
        session, _ = open_session(graph, node.outputs, folder, library, threads)
        position_bytes = {32: 8 * self.dim, 16: 4 * self.dim + 8, 8: 2 * self.dim + 8 + self.dim // 8}[self.bits]
        own = np.full((3 * WIDTH, 1 + self.kv_heads, BLOCK, position_bytes), 255, np.uint8)
        shuffled = np.random.default_rng(threads).permutation(3 * WIDTH).reshape(3, WIDTH)

        def run(qkv, places, cache=own, tables=shuffled):
            parts = [qkv] if self.joined else self.split(qkv)
            feeds = {name: np.ascontiguousarray(part[None]) for name, part in zip(names, parts, strict=True)}
            places = np.array([(*place, 1)[:3] for place in places], np.int64)
            feeds |= {PLACES: places, TABLES: np.array(tables, np.int64), CACHE: cache}
            return session.run(None, feeds)[0][0]

        return run


CASES = [
    Case(),
    Case(heads=2, dim=16, pairs=8, joined=False),
    Case(heads=14, kv_heads=1, dim=16, pairs=3, interleaved=True),
    Case(heads=2, dim=96, pairs=36, window=150),
    Case(heads=2, kv_heads=1, dim=256, pairs=0, window=1),
    Case(heads=4, window=8),
    Case(heads=2, kv_heads=1, dim=128, pairs=48, norms=True),
]


# Against exact arithmetic, for inputs of unit variance.
TOLERANCES = {32: 2e-5, 16: 2e-3, 8: 0.2}
each_format = pytest.mark.parametrize("bits", TOLERANCES)


@each_format
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_equals_numpy_with_the_same_bits_however_it_is_fed(case, bits, tmp_path_factory, library):
    case = replace(case, bits=bits)
    qkv = case.tokens(300)
    whole = case.open(tmp_path_factory.mktemp("m"), library, threads=1)(qkv, [(0, p) for p in range(300)])
    np.testing.assert_allclose(whole, case.expected(qkv), rtol=0, atol=TOLERANCES[bits], equal_nan=False)
    assert (whole - case.expected(qkv)).std() < TOLERANCES[bits] / 10

    # Two rows at once, at different paces: single tokens and chunks, on either side of segment boundaries.
    run, done = case.open(tmp_path_factory.mktemp("m"), library, threads=3), [0, 0]
    for counts in [(1, 7), (1, 118), (3, 1), (120, 1), (5, 1), (1, 1), (100, 125), (1, 3), (0, 1), (68, 42)]:
        places = [(row + 1, done[row] + offset) for row in (1, 0) for offset in range(counts[row])]
        positions = [position for _, position in places]
        np.testing.assert_array_equal(run(qkv[positions], places), whole[positions])
        done = [a + b for a, b in zip(done, counts, strict=True)]
    assert done == [300, 300]


@each_format
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", [Case(), Case(heads=2), Case(heads=4, window=200)], ids=range(3))
def test_rows_that_share_blocks_keep_their_bits(case, bits, threads, tmp_path, library):
    """Such rows share tiles, in the segments that lie wholly in common blocks."""
    case = replace(case, bits=bits)
    run = case.open(tmp_path, library, threads)
    common = case.tokens(288)
    tables = np.arange(3 * WIDTH).reshape(3, WIDTH)
    run(common, [(0, p) for p in range(288)], tables=tables)
    for starts, counts in [((288, 256, 160), (1, 1, 1)), ((288, 288, 128), (30, 2, 40)), ((288, 96, 256), (2, 3, 1))]:
        endings = [case.tokens(count, row + 1) for row, count in enumerate(counts)]
        places = [[(row, starts[row] + p) for p in range(counts[row])] for row in range(3)]
        shared = np.where(np.arange(WIDTH) < np.array(starts)[:, None] // BLOCK, tables[0], tables)
        alone = [run(ending, own, tables=shared) for ending, own in zip(endings, places, strict=True)]
        together = run(np.concatenate(endings), [place for own in places for place in own], tables=shared)
        np.testing.assert_array_equal(together, np.concatenate(alone))


def test_large_scores_do_not_overflow(tmp_path, library):
    case = Case()
    qkv = case.tokens(200) * 8
    got = case.open(tmp_path, library)(qkv, [(0, p) for p in range(200)])
    np.testing.assert_allclose(got, case.expected(qkv), rtol=0, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e6])
def test_no_dot_overflows_when_all_features_are_alike(bits, size, tmp_path, library):
    case = Case(heads=2, kv_heads=1, dim=512, pairs=0, bits=bits)
    y = case.open(tmp_path, library)(np.full_like(case.tokens(200), size), [(0, p) for p in range(200)])
    np.testing.assert_allclose(y, size, rtol=3e-3, atol=1e-24)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_large_bias_in_the_keys_costs_little_precision(bits, tmp_path, library):
    case = Case(heads=2, kv_heads=1, dim=64, pairs=24, bits=bits)
    qkv = case.tokens(300)
    qkv[:, [60, 63, 2 * 64 + 60, 2 * 64 + 63]] += [8, -8, 150, -60]
    y = case.open(tmp_path, library)(qkv, [(0, p) for p in range(300)])
    assert (y - case.expected(qkv)).std() < {16: 3e-3, 8: 0.04}[bits]


@each_format
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_nan_reaches_the_output(bits, fault, part, tmp_path, library):
    case = Case(heads=2, bits=bits, pairs=0)
    qkv = case.tokens(200)
    qkv[150, (2 if part == "key" else 4) * case.dim + np.arange(case.dim)] = fault
    y = case.open(tmp_path, library)(qkv, [(0, p) for p in range(200)])
    assert not np.isfinite(y[150:, : case.dim]).any()
    assert np.isfinite(y[: 144 if bits == 32 else 150]).all()  # in floats, a tile's zero weights meet the value


BAD_PLACES = [(3, 0), (-1, 0), (0, CAPACITY), (0, -1), (0, 2**40), (0,), (1, 0, 3), (0, 0, 0)]


@pytest.mark.parametrize("places", [*([place] for place in BAD_PLACES), [(0, 0), (0, 1)]])
def test_a_bad_place_is_an_error(places, tmp_path, library):
    case = Case()
    with pytest.raises(Exception, match="step 0 of a genloop chain: .*place"):
        case.open(tmp_path, library)(case.tokens(1), places)


@pytest.mark.parametrize(
    "shape", [(1, 2, 16, 256), (1, 3, 48, 256), (1, 3, 8, 256), (1, 3, 16, 255), (0, 3, 16, 256), (1, 3, 0, 256)]
)
def test_a_cache_of_the_wrong_shape_is_an_error(shape, tmp_path, library):
    case = Case()
    with pytest.raises(Exception, match="step 0 of a genloop chain"):
        case.open(tmp_path, library)(case.tokens(1), [(0, 0)], np.zeros(shape, np.uint8), [[0]])


@pytest.mark.parametrize("tables", [[[-1]], [[3 * WIDTH]], [[0, 2**40]], np.zeros((1, 0)), [[0]]])
def test_a_bad_table_is_an_error(tables, tmp_path, library):
    case = Case()
    with pytest.raises(Exception, match="step 0 of a genloop chain: .*table"):
        case.open(tmp_path, library)(case.tokens(1), [(0, BLOCK)], tables=tables)
