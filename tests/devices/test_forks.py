"""A process that forks after a load."""

import os

import pytest

from tests.support.helpers import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")

SCRIPT = """
import gc, multiprocessing, os, signal, sys
import genloop

folder, device = sys.argv[1:]
model = genloop.load(folder, device=device, threads=2)
single = genloop.load(folder, device="cpu", threads=1)
seq = model.sequence([5, 6])
want = seq.generate(max_tokens=4).tokens

def attempt(call):
    try:
        return call()
    except genloop.DeviceError as error:
        return "refused" if "fork" in str(error) and "spawn" in str(error) else error

def generate(model):
    return "right" if model.sequence([5, 6]).generate(max_tokens=4).tokens == want else "wrong"

def inherited(_=None):
    return attempt(lambda: generate(model))

def anew(_=None):
    return generate(genloop.load(folder, device="cpu", threads=2))

def drop():
    global model, seq
    seq.close()
    del model, seq
    gc.collect()

CASES = {
    "exit": lambda: None,
    "drop": drop,
    "step": lambda: attempt(lambda: seq.generate(max_tokens=4)),
    "inherited": inherited,
    "single": lambda: generate(single),
    "anew": anew,
    "same device": lambda: attempt(lambda: generate(genloop.load(folder, device=device))),
}
for name, case in CASES.items():
    if not (child := os.fork()):
        signal.alarm(30)  # a child that hangs must not outlive the test
        print(name, case(), end=" ")
        sys.exit(0)
    print(os.waitpid(child, 0)[1], flush=True)
with multiprocessing.get_context("fork").Pool(1, signal.alarm, (30,)) as pool:
    print("pool", *pool.map(inherited, [0]), *pool.map(anew, [0]))
print("parent", inherited())
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("webgpu", marks=pytest.mark.webgpu)])
def test_a_child_works_or_is_refused_and_always_exits(folder, device):
    assert python("-c", SCRIPT, folder, device).splitlines() == [
        "exit None 0",
        "drop None 0",
        "step refused 0",
        "inherited refused 0",
        "single right 0",
        "anew right 0",
        f"same device {'right' if device == 'cpu' else 'refused'} 0",
        "pool refused right",
        "parent right",
    ]
