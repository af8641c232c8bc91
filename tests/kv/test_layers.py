"""Caches whose layers differ in size or share their keys and values, and graphs that are native in only some layers."""

import functools

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.model import parts_of
from tests.support import kinds
from tests.support.helpers import assert_close, assert_fresh, some_tokens
from tests.support.machine import run_machine
from tests.support.plain import PlainModel, divergence

TOKENS = some_tokens(700)


@pytest.fixture(scope="module")
def int8(checkpoint, tmp_path_factory):
    return genloop.convert(checkpoint, tmp_path_factory.mktemp("int8"), precision="int8")


def stock_attentions(model):
    return sum(node.op_type == "GroupQueryAttention" for node in ir.load(parts_of(model).decoder.prepared.graph).graph)


@pytest.mark.parametrize("kv_cache", ["auto", "int8"])
@pytest.mark.parametrize("edit", [kinds.uneven, kinds.borrowing])
def test_wholly_native_layers_give_the_same_bits(int8, tmp_path, edit, kv_cache):
    folder = kinds.edited(int8, tmp_path, edit)
    load = functools.partial(genloop.load, folder, device="cpu", kernels="native", kv_cache=kv_cache)
    other = load(threads=1, prefix_reuse=False)

    def fresh(tokens):
        return other.sequence(tokens).logits(last=len(tokens))

    assert not stock_attentions(other)
    assert divergence(PlainModel(folder).logits(TOKENS[:200]), fresh(TOKENS[:200])) < 5e-3
    run_machine(lambda: load(threads=2), fresh, 0, examples=2)


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_a_shared_layer_takes_no_memory(world, folder, kernels):
    shared = genloop.load(world("shared layers").path, device="cpu", kernels=kernels)
    whole = genloop.load(folder, device="cpu", kernels=kernels)
    assert 2 * parts_of(shared).context.cache.bytes_per_token == parts_of(whole).context.cache.bytes_per_token


@pytest.mark.parametrize("layer", [0, 1])
def test_only_the_uncovered_layer_is_stock(folder, tmp_path, layer):
    """Up to the end of the context, which is no power of two."""
    path = kinds.edited(folder, tmp_path, functools.partial(kinds.soft_capped, layer=layer))
    model = genloop.load(path, device="cpu", kernels="native")
    assert stock_attentions(model) == 1
    assert not parts_of(model).decoder.prepared.invariant
    assert_close(model.sequence(TOKENS).logits(last=len(TOKENS)), PlainModel(path).logits(TOKENS))
    with pytest.raises(genloop.DeviceError, match="does not cover all"):
        genloop.load(path, device="cpu", kv_cache="int8")


def test_integer_strips_in_rows(int8, tmp_path):
    """The native layer's keys are copied by a fork, by growth and by a batch's gathering."""
    path = kinds.edited(int8, tmp_path, kinds.soft_capped)
    model = genloop.load(path, device="cpu", kernels="native")
    first = model.sequence(TOKENS[:37])
    first.logits()
    forks = [first.fork() for _ in range(3)]
    for fork, end in zip(forks, (38, 41, 300), strict=True):
        fork.append(TOKENS[37:end])
    got = model.logits([forks[2], first, forks[0], forks[1]])
    assert divergence(PlainModel(path).logits(TOKENS[:300])[[299, 36, 37, 40]], got) < 1e-3


@pytest.mark.parametrize("layer", [0, 1])
def test_layers_that_share_are_native_together_or_not_at_all(folder, tmp_path, layer):
    path = kinds.edited(folder, tmp_path, kinds.borrowing, functools.partial(kinds.soft_capped, layer=layer))
    model = genloop.load(path, device="cpu", kernels="native")
    assert stock_attentions(model) == 2
    assert_fresh(model.sequence(TOKENS[:300]), PlainModel(path))


def test_uneven_layers_that_cannot_write_in_place(folder, tmp_path):
    path = kinds.edited(folder, tmp_path, kinds.uneven, kinds.half_past)
    model = genloop.load(path, device="cpu")
    sequence = model.sequence(TOKENS[:30])
    sequence.logits()
    sequence.rewind(to=19)
    sequence.append(TOKENS[19:25])
    want = PlainModel(path).logits(TOKENS[:25])[-1]
    np.testing.assert_allclose(sequence.logits(), want, atol=0.02)  # its past is rounded to float16


def test_uneven_layers_refuse_adapters(world, checkpoint, tmp_path):
    adapter = kinds.write_adapter(tmp_path, checkpoint, ["q_proj"], merge=False)
    with pytest.raises(genloop.InputError, match="differ in size"):
        genloop.load(world("uneven layers").path, device="cpu").sequence([3], adapter=adapter)
