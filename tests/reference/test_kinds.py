"""Real exporters' hybrids and long rope, PEFT's adapters, and hidden states, against transformers."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import genloop
from genloop.model import parts_of
from scripts import environments, exports
from tests.support.architectures import write_architecture
from tests.support.helpers import assert_close, some_tokens
from tests.support.tiny import write_checkpoint

pytestmark = pytest.mark.reference

TOKENS, SCRIPT = some_tokens(30), Path(__file__).with_name("outside_kinds.py")
EXPORTERS = {
    "genai": lambda source, target: exports.build_genai(source, target, "fp32"),
    "optimum": exports.build_optimum,
    "mobius": exports.build_mobius,
}
CASES = ["llama", "phi3", "qwen3", "gemma3", "gpt2", "llama-genai", "llama-optimum", "llama-mobius", "phi3-genai"]


@pytest.fixture(scope="module")
def made():
    def make(folder):
        np.save(folder / "tokens.npy", TOKENS)
        write_checkpoint(folder / "llama", architectures=["LlamaForCausalLM"])
        write_architecture(folder / "phi3", "phi3", architectures=["Phi3ForCausalLM"])
        for name in ("qwen3", "gemma3", "gpt2"):
            write_architecture(folder / name, "gemma3_text" if name == "gemma3" else name)
        subprocess.run([environments.reference(), SCRIPT, folder], check=True)
        for name, tool in (case.split("-") for case in [*CASES, "lfm2-genai"] if "-" in case):
            EXPORTERS[tool](folder / name, folder / f"{name}-{tool}")

    folder = exports.made_once("kinds", SCRIPT, make)
    return folder, np.load(folder / "results.npz")


def check(model, want, **options):
    """Steps from 12 tokens to 22, a rewind to 14, and a batch with all 30."""
    sequence, longer = model.sequence(TOKENS[:12], **options), model.sequence(TOKENS, **options)
    for token in TOKENS[12:22]:
        sequence.append(token)
        assert_close(sequence.logits(), want[len(sequence) - 1])
    sequence.rewind(to=14)
    assert_close(model.logits([sequence, longer]), want[[13, -1]])
    assert_close(longer.logits(last=30), want)
    return longer


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("case", [*CASES, "lfm2-genai"])
def test_logits_and_hidden_states(made, case, kernels):
    (folder, want), name = made, case.split("-")[0]
    model = genloop.load(folder / case, device="cpu", precision="fp32", kernels=kernels)
    assert bool(parts_of(model).manifest.names.states) == (name == "lfm2")
    assert_close(check(model, want[name]).output("hidden_states"), want[f"{name} hidden"])


@pytest.mark.parametrize("case", CASES)
def test_a_peft_adapter(made, case):
    (folder, want), name = made, case.split("-")[0]
    assert np.abs(want[f"{name} adapted"] - want[name]).max() > 0.1
    model = genloop.load(folder / case, device="cpu", precision="fp32")
    check(model, want[f"{name} adapted"], adapter=folder / f"{name}-adapter")
