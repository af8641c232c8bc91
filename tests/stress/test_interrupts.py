"""Ctrl-C at random bytecodes of an engine's steps."""

import pytest

import genloop
from tests.stress.support import SEED, scaled
from tests.support.interrupts import interrupt_engines


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_no_interrupt_changes_a_token(checkpoint, precision):
    model = genloop.load(checkpoint, device="cpu", precision=precision, kernels="native")
    interrupt_engines(model, scaled(2000), seed=SEED + (precision == "int8"))
