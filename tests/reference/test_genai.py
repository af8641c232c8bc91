"""onnxruntime-genai loads our folders, and we load its."""

import pytest

import genloop
from scripts.exports import genai_export
from tests.support.architectures import write_architecture
from tests.support.helpers import SMOL, assert_close, greedy_tokens
from tests.support.plain import PlainModel

pytestmark = [pytest.mark.reference, pytest.mark.real]

PROMPT = "The capital of France is"


def test_genai_runs_our_fp32(outside, smol, smol_folder):
    want = smol.sequence(PROMPT).generate(max_tokens=24).tokens
    assert tuple(outside("genai_greedy", smol_folder, {"prompt": PROMPT, "count": 24})) == want


def test_genai_runs_our_quantized_folders(outside, smol, smol_quantized):
    tokens = outside("genai_greedy", smol_quantized, {"prompt": PROMPT, "count": 4})
    assert tokens.tolist() == greedy_tokens(PlainModel(smol_quantized), smol.encode(PROMPT), 4)


@pytest.mark.parametrize("name", ["smollm3", "granite", "granitemoehybrid", "gemma3"])
def test_genai_knows_our_model_types(outside, name, tmp_path):
    folder = genloop.convert(write_architecture(tmp_path / "source", name), tmp_path / "out", precision="fp32")
    want = genloop.load(folder, device="cpu").sequence(PROMPT).generate(max_tokens=8).tokens
    assert tuple(outside("genai_greedy", folder, {"prompt": PROMPT, "count": 8})) == want


def test_its_fp32_export_equals_our_conversion(smol):
    ours, theirs = (model.sequence(PROMPT) for model in (smol, genloop.load(genai_export(SMOL, "fp32"))))
    assert theirs.generate(max_tokens=12).tokens == ours.generate(max_tokens=12).tokens
    for seq in (ours, theirs):
        seq.rewind(4)
        seq.append(" and Rome" * 150)
    assert_close(theirs.logits(last=20), ours.logits(last=20))


def test_its_int4_export():
    folder = genai_export(SMOL, "int4")
    model = genloop.load(folder)
    seq = model.sequence("Monday, Tuesday, Wednesday,")
    assert (model.precision, seq.logits().argmax()) == ("int4", PlainModel(folder).logits(seq.tokens)[-1].argmax())
    assert seq.generate(max_tokens=3).text == " Thursday, Friday"
    assert "Paris" in genloop.Chat(model).send("What is the capital of France?", max_tokens=20).text
