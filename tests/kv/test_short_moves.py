"""Many short moves around the ends of blocks, passes, tiers and snapshots, on each kind of cache."""

import functools

import pytest

import genloop
from tests.support.machine import Way
from tests.support.short_moves import shrink_sizes, walk_short_moves


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    shrink_sizes(monkeypatch)


def load(path, kernels, **options):
    return genloop.load(path, device="cpu", kernels=kernels, threads=1, **options)


@pytest.mark.parametrize(("kernels", "rounds"), [("native", 30), ("stock", 8)])
def test_fp32(folder, plain, kernels, rounds):
    walk_short_moves(load(folder, kernels, prefix_reuse=True), [Way(plain.logits)], 1e-3, rounds=rounds)


def test_the_int8_cache_gives_the_same_bits(checkpoint):
    quantized = functools.partial(load, checkpoint, "native", precision="int4", kv_cache="int8")
    other = quantized(prefix_reuse=False)
    way = Way(lambda tokens: other.sequence(tokens).logits(last=len(tokens)))
    walk_short_moves(quantized(), [way], 0, rounds=8, around=(16, 32))


@pytest.mark.parametrize(("kind", "kernels"), [("hybrid", "native"), ("long rope", "native"), ("concat", "stock")])
def test_other_kinds_of_model(world, kind, kernels):
    model = load(world(kind).path, kernels, prefix_reuse=True)
    walk_short_moves(model, world(kind).ways, 1e-3, rounds=5, seed=1, around=(16, 32))
