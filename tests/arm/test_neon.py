import os
from pathlib import Path

import pytest

import genloop
from tests.support.helpers import greedy_tokens, python
from tests.support.machine import run_machine

WITHOUT_SDOT = """
import sys, genloop
model = genloop.load(sys.argv[1], device="cpu")
print(model.kernels, *model.sequence([5, 6, 7]).generate(3, min_tokens=3).tokens)
try:
    genloop.load(sys.argv[1], kernels="native")
except genloop.DeviceError as error:
    print(error)
"""


def test_a_load_checks_the_kernels_and_takes_them(model):
    assert model.instruction_set == "neon"
    assert list(Path(os.environ["GENLOOP_CACHE"]).glob("checks/*/result.json"))


def test_the_state_machine_in_fp32(folder, plain):
    run_machine(lambda: genloop.load(folder, kernels="native"), plain.logits, 1e-3, examples=2, steps=15)


def test_the_state_machine_gives_the_same_bits_in_int4(checkpoint):
    def load(**options):
        return genloop.load(checkpoint, precision="int4", kernels="native", **options)

    other = load(threads=1, prefix_reuse=False)
    run_machine(load, lambda tokens: other.sequence(tokens).logits(last=len(tokens)), 0, examples=2, steps=15)


@pytest.mark.skipif("QEMU_EXECVE" not in os.environ, reason="needs qemu")
def test_a_processor_without_sdot_uses_stock_operators(folder, plain):
    answer, refusal = python("-c", WITHOUT_SDOT, folder, env=os.environ | {"QEMU_CPU": "cortex-a72"}).splitlines()
    assert answer.split() == ["stock", *map(str, greedy_tokens(plain, [5, 6, 7], 3))]
    assert "64-bit Arm with sdot" in refusal
