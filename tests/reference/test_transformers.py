"""transformers decides what a checkpoint means."""

import numpy as np
import pytest

import genloop
from tests.support.helpers import assert_close, some_tokens
from tests.support.llama import VARIANTS
from tests.support.tiny import write_checkpoint

pytestmark = pytest.mark.reference


def logits_of(model, tokens):
    """A prefill of several chunks, then single steps."""
    seq = model.sequence(tokens[:-8])
    rows = list(seq.logits(last=len(seq)))
    for token in tokens[-8:]:
        seq.append(token)
        rows.append(seq.logits())
    return np.ravel(rows)


def test_tiny_variants(outside, tmp_path, record_property):
    tokens = some_tokens(300)
    sources = [write_checkpoint(tmp_path / name, **settings) for name, settings in VARIANTS.items()]
    got = np.concatenate([logits_of(genloop.load(source, precision="fp32"), tokens) for source in sources])
    want = outside("transformers_logits", tmp_path, dict.fromkeys(VARIANTS, tokens))
    record_property("max_difference", np.abs(got - want).max())
    assert_close(got, want)


@pytest.mark.real
def test_smol_logits(outside, smol, smol_checkpoint, record_property):
    text = " ".join(f"In {1900 + 7 * n}, the town had {n * n + 3} bridges and a café." for n in range(18))
    tokens = smol.sequence(smol.prepare(text)).tokens
    assert len(tokens) > 300
    got, want = logits_of(smol, tokens), outside("transformers_logits", smol_checkpoint, {".": tokens})
    record_property("max_difference", np.abs(got - want).max())
    assert_close(got, want)


@pytest.mark.real
def test_chat_template_ids(outside, smol, smol_checkpoint):
    def conversation(*roles_and_contents):
        return [{"role": role, "content": content} for role, content in roles_and_contents]

    conversations = [
        conversation(("user", "Hi")),
        conversation(("system", "Be brief."), ("user", " café 🙂\r\n\t日本 ")),
        conversation(("user", "What is 12 + 30?"), ("assistant", "42.\n"), ("user", "")),
    ]
    got = [token for messages in conversations for token in smol.prepare(messages)["input_ids"][0].tolist()]
    assert got == outside("template_ids", smol_checkpoint, conversations).tolist()
