"""Real exports by other tools, as they come, against transformers."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import genloop
from genloop.cli.main import main
from genloop.model import parts_of
from scripts import exports
from tests.support.exports import made_outside
from tests.support.helpers import SMOL, assert_close

pytestmark = pytest.mark.reference

WHISPER, T5 = "openai/whisper-tiny", "google/flan-t5-small"
TINY = ["mistral", "phi3", "phi3-partial", "qwen2", "qwen3", "gemma2", "gemma3", "olmo"]
TEXT = {
    "genai": ("smol", lambda: exports.genai_export(SMOL, "fp32")),
    "optimum": ("smol", lambda: exports.optimum_export(SMOL)),
    "mobius": ("smol", lambda: exports.mobius_export(SMOL)),
    "optimum-gpt2": ("gpt2", lambda: exports.optimum_export("distilbert/distilgpt2")),
}
ENCODER_DECODERS = {
    "optimum": ("whisper", lambda: exports.optimum_export(WHISPER, "automatic-speech-recognition")),
    "optimum-split": ("whisper", lambda: ENCODER_DECODERS["optimum"][1]() / "decoder_with_past_model.onnx"),
    "genai": ("whisper", lambda: exports.genai_export(WHISPER, "fp32")),
    "mobius": ("whisper", lambda: exports.mobius_export(WHISPER)),
    "optimum-t5": ("t5", lambda: exports.optimum_export(T5, "text2text-generation")),
}


def walk(model, tokens, rows, **options):
    """Chunks, steps, a rewind, a chunk after it, and a ragged batch. Returns the largest difference from `rows`."""
    tokens, end, got, lengths = tokens.tolist(), len(rows), [], []
    seq = model.sequence(tokens[:3], **options)
    for length in (3, 10, 11, 12, 5, end - 2, end - 1, end, 13):
        if length < len(seq):
            seq.rewind(to=length)
        elif length > len(seq):
            seq.append(tokens[len(seq) : length])
        got.append(seq.logits())
        lengths.append(length)
    seq.append(tokens[13:15])
    got += list(model.logits([seq, model.sequence(tokens[:4], **options), model.sequence(tokens[:end], **options)]))
    want = rows[np.array([*lengths, 15, 4, end]) - 1]
    assert_close(got, want)
    return np.abs(got - want).max()


def operators(model):
    return {node.op_type for node in ir.load(parts_of(model).decoder.prepared.graph).graph}


@pytest.mark.real
@pytest.mark.parametrize("export", TEXT)
def test_real_text_exports(export, record_property):
    name, folder = TEXT[export]
    model, want = genloop.load(folder(), device="cpu"), np.load(made_outside("text") / f"{name}.npz")
    record_property("max_difference", walk(model, want["tokens"], want["logits"]))
    assert model.kernels == "stock" or not {"MatMul", "Softmax", "GroupQueryAttention"} & operators(model)


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "auto") for name in TINY), ("mistral", "stock"), ("phi3", "stock")]
)
def test_tiny_optimum_exports(name, kernels, record_property):
    """optimum's Phi-3 graph holds only the short rotary tables, and by itself is wrong past 16 tokens."""
    folder = made_outside("tiny")
    model, want = genloop.load(folder / name, device="cpu", kernels=kernels), np.load(folder / f"{name}.npz")
    assert (model.context_length, parts_of(model).decoder.prepared.obstacle) == (128, None)
    record_property("max_difference", walk(model, want["tokens"], want["logits"]))


@pytest.mark.parametrize("provider", ["cpu", "default"])
def test_tiny_long_rope_by_mobius(provider):
    """For the CPU, its graph is wrong by itself past 16 tokens. Otherwise it has opset 23's Attention."""
    tiny = made_outside("tiny")

    def make(folder):
        exports.build_mobius(tiny / "phi3-checkpoint", folder / "export", provider)

    folder = exports.made_once(f"mobius-{provider}-{tiny.name}", Path(exports.__file__), make)
    model, want = genloop.load(folder / "export", device="cpu"), np.load(tiny / "phi3.npz")
    assert (model.context_length, parts_of(model).decoder.prepared.obstacle) == (128, None)
    walk(model, want["tokens"], want["logits"])


@pytest.mark.real
@pytest.mark.parametrize("export", ENCODER_DECODERS)
def test_encoder_decoders(export, record_property):
    name, folder = ENCODER_DECODERS[export]
    model, want = genloop.load(folder(), device="cpu"), np.load(made_outside("encoder_decoders") / f"{name}.npz")
    source = {"input_features" if name == "whisper" else "input_ids": want["source"]}
    record_property("max_difference", walk(model, want["tokens"], want["logits"], source=source))
    seq = model.sequence(want["prompt"], source=source)
    seq.generate(max_tokens=24 - len(seq))
    assert list(seq.tokens) == want["tokens"].tolist()


def test_to_t5_a_prompt_is_the_source(capsys):
    folder = ENCODER_DECODERS["optimum-t5"][1]()
    model, prompts = (
        genloop.load(folder, device="cpu"),
        ["Translate English to German: The house is small.", "Is the sun hot?"],
    )
    alone = [model.sequence(source=prompt).generate(12) for prompt in prompts]
    assert alone[0].tokens == (644, 4598, 229, 5683, 5, 1)  # transformers' "Das Haus ist kleine."
    together = model.generate(prompts, max_tokens=12, drafter=genloop.DraftModel(model), draft_tokens=3)
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    sequence = model.sequence(source=prompts[0])
    beam = genloop.beam_search(sequence, 3, 12)[0]
    assert_close(beam.logprobs, sequence.score(beam.tokens))
    assert model.sequence(source=prompts[1]).generate(constraint=genloop.Choice(["yes", "no"])).parsed in ("yes", "no")
    with pytest.raises(genloop.InputError, match=r"needs '\{', which this model's vocabulary cannot spell"):
        model.sequence(source=prompts[1]).generate(constraint=genloop.JsonSchema({"type": "object"}))
    with pytest.raises(genloop.InputError, match="after 'yes': no token of this model's vocabulary fits"):
        model.sequence(source=prompts[1]).generate(constraint=genloop.Regex("yes[{}]"))
    assert main(["run", str(folder), prompts[0], "--max-tokens=12", "--device=cpu"]) == 0
    assert capsys.readouterr().out == alone[0].text + "\n"
