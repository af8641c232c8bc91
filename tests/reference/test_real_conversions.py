"""Real Granite and SmolLM3, converted, against transformers on the first 512 tokens of WikiText-2's test split."""

import numpy as np
import onnx_ir as ir
import pytest
from tokenizers import Tokenizer

import genloop
from genloop.loading.hub import Repository
from genloop.model import parts_of
from tests.reference.test_conversions import ask_transformers
from tests.support.helpers import GRANITE, SMOLLM3, assert_close
from tests.support.plain import log_softmax

pytestmark = pytest.mark.real

MODELS = [pytest.param(GRANITE, marks=pytest.mark.reference), pytest.param(SMOLLM3, marks=pytest.mark.large)]
LENGTH = 512
FP32_LENGTH = 96  # past the first block of the cache


@pytest.fixture(scope="module", params=MODELS)
def known(request, shared_data, tmp_path_factory):
    """The hub id, the tokens, and transformers' logits for them."""
    source = Repository(request.param).download_checkpoint()
    text = (shared_data / "text/wikitext-2-test-head.txt").read_text("utf-8")[:10_000]
    tokens = np.array(Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids[:LENGTH])
    answers = ask_transformers({"logits": (source, {"input_ids": tokens})}, tmp_path_factory.mktemp("real"))
    return request.param, tokens, np.load(answers / "logits.npy")


def test_fp32(known, record_property):
    hub_id, tokens, want = known
    with genloop.load(hub_id, device="cpu", precision="fp32") as model:
        got = model.sequence(tokens[:FP32_LENGTH]).logits(last=FP32_LENGTH)
    record_property("max_difference", np.abs(got - want[:FP32_LENGTH]).max())
    assert_close(got, want[:FP32_LENGTH])


def test_int8(known, record_property):
    hub_id, tokens, want = known
    with genloop.load(hub_id, device="cpu", precision="int8", kernels="native", prefix_reuse=False) as model:
        operators = [node.op_type for node in ir.load(parts_of(model).decoder.prepared.graph).graph]
        assert operators[operators.index("Chain") :] == ["Chain"]
        whole = model.sequence(tokens).logits(last=LENGTH)
        stepped = model.sequence(tokens[:61])
        for position in range(61, 67):
            np.testing.assert_array_equal(stepped.logits(), whole[position - 1])
            stepped.append(tokens[position : position + 1])
    rows = zip(map(log_softmax, want), map(log_softmax, whole), strict=True)
    kl = np.mean([np.exp(exact) @ (exact - rounded) for exact, rounded in rows])
    record_property("kl", kl)
    assert 0 < kl <= 0.01
