import functools

import pytest

import genloop
from tests.support.machine import run_machine
from tests.support.worlds import WORLDS


@pytest.mark.parametrize("kernels", ["stock", "native"])
def test_fp32(kernels, folder, plain):
    run_machine(lambda: genloop.load(folder, device="cpu", kernels=kernels, prefix_reuse=True), plain.logits, 1e-3)


@pytest.mark.parametrize(("precision", "kv_cache"), [("int4", "auto"), ("int8", "auto"), ("int4", "int8")])
def test_quantized_models_give_the_same_bits(precision, kv_cache, checkpoint):
    load = functools.partial(genloop.load, checkpoint, precision=precision, kv_cache=kv_cache, kernels="native")
    other = load(threads=1, prefix_reuse=False)
    run_machine(lambda: load(threads=2), lambda tokens: other.sequence(tokens).logits(last=len(tokens)), 0)


@pytest.mark.parametrize("kernels", ["stock", "native"])
@pytest.mark.parametrize("kind", WORLDS)
def test_each_kind_of_model(world, kind, kernels):
    world(kind).check(lambda path: genloop.load(path, device="cpu", kernels=kernels, prefix_reuse=True), examples=6)
