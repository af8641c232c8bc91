import genloop
from tests.support.machine import run_machine


def test_fp32_on_stock_operators(folder, plain):
    run_machine(lambda: genloop.load(folder, device="cpu"), plain.logits, 1e-3)
