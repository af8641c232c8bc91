"""The state machine, for longer and from another seed, on every kind of model and every device."""

import functools

import pytest

import genloop
from tests.stress.support import SEED, scaled
from tests.support.machine import Way, run_machine
from tests.support.worlds import WORLDS, World

KINDS = ["plain", *WORLDS]


@pytest.fixture(params=KINDS)
def kind(request, world, folder, plain):
    return World(folder, [Way(plain.logits)]) if request.param == "plain" else world(request.param)


@pytest.mark.parametrize("kernels", ["native", "stock"])
def test_cpu(kind, kernels):
    load = functools.partial(genloop.load, device="cpu", kernels=kernels)
    kind.check(load, examples=scaled(8), steps=60, seed=SEED + 1000 * (kernels == "stock"))


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_the_same_bits(precision, checkpoint):
    load = functools.partial(genloop.load, checkpoint, device="cpu", precision=precision, kernels="native")
    other = load(threads=1)

    def fresh(tokens):
        return other.sequence(tokens).logits(last=len(tokens))

    run_machine(lambda: load(threads=2), fresh, 0, examples=scaled(30), steps=60, seed=SEED)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("capture", [0, 1])
def test_emulated_cuda(kind, capture):
    load = functools.partial(genloop.load, device="cuda", provider_options={"enable_cuda_graph": capture})
    kind.check(load, examples=scaled(4), steps=40, seed=SEED + 2000 + capture)


@pytest.mark.filterwarnings("ignore:.*long passes")
@pytest.mark.parametrize(
    "device", [pytest.param("webgpu", marks=pytest.mark.webgpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_gpu(kind, device, request):
    model = genloop.load(kind.path, device=device)
    if "hidden long rope" in request.node.name and model.stages["decoder"].pass_tokens:
        pytest.skip("refused: this rope needs a long pass, which this device computes wrongly")
    kind.check(lambda path: model, examples=scaled(5), steps=25, seed=SEED + 3000)
