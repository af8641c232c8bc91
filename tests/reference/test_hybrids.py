"""onnxruntime-genai's exports of LFM2 and Qwen3.5, against transformers and in the state machine."""

import subprocess
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from scripts import environments, exports
from tests.support.helpers import assert_close, some_tokens
from tests.support.machine import run_machine
from tests.support.plain import PlainModel, log_softmax
from tests.support.tiny import write_checkpoint

pytestmark = pytest.mark.reference

TOKENS, SCRIPT = some_tokens(300), Path(__file__).with_name("outside_hybrids.py")
HYBRIDS = ["lfm2", "qwen3_5"]


@pytest.fixture(scope="module")
def made():
    def make(folder):
        np.save(folder / "tokens.npy", TOKENS)
        write_checkpoint(folder / "llama")
        subprocess.run([environments.reference(), SCRIPT, folder], check=True)
        for name in HYBRIDS:
            for precision in ("fp32", "int4"):
                exports.build_genai(folder / name, folder / f"{name}-{precision}", precision)

    return exports.made_once("hybrids", SCRIPT, make)


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_logits_and_hidden_states(made, name, kernels):
    results = np.load(made / "results.npz")
    want = results[name]
    sequence = genloop.load(made / f"{name}-fp32", device="cpu", kernels=kernels).sequence(TOKENS[:250])
    for token in TOKENS[250:270]:
        sequence.append(token)
        assert_close(sequence.logits(), want[len(sequence) - 1])
    for length in (265, 257, 256, 100):
        sequence.rewind(to=length)
        assert_close(sequence.logits(), want[length - 1])
    sequence.append(TOKENS[100:])
    assert np.abs(sequence.logits(last=300) - want).max() < 5e-5  # a norm without its epsilon is within the usual 1e-3
    for layer, states in enumerate(results[f"{name} hidden"]):
        assert_close(sequence.output("hidden_states", layer, 300), states)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_products_and_attention_are_native(made, name, precision):
    model = genloop.load(made / f"{name}-{precision}", device="cpu", kernels="native")
    operators = {node.op_type for node in ir.load(model.stages["decoder"].graph).graph}
    assert "Chain" in operators
    assert not operators & {"MatMul", "MatMulNBits", "GroupQueryAttention", "RotaryEmbedding"}


@pytest.mark.parametrize("name", HYBRIDS)
def test_int4_is_near_a_plain_run_of_its_file(made, name):
    path = made / f"{name}-int4"
    want = log_softmax(PlainModel(path).logits(TOKENS))
    got = log_softmax(genloop.load(path, device="cpu", kernels="native").sequence(TOKENS).logits(last=300))
    assert (np.exp(want) * (want - got)).sum(axis=1).mean() <= 0.01


@pytest.mark.parametrize(("kernels", "prefix_reuse"), [("native", True), ("stock", "auto")])
@pytest.mark.parametrize("name", HYBRIDS)
def test_the_state_machine(made, name, kernels, prefix_reuse):
    path = made / f"{name}-fp32"

    def load():
        return genloop.load(path, device="cpu", kernels=kernels, prefix_reuse=prefix_reuse)

    run_machine(load, PlainModel(path).logits, 1e-3, examples=8)
