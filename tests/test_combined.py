"""What the README calls free to combine, all at once, against plain decoding with the adapter merged in."""

import re

import pytest

import genloop
from tests.support.architectures import write_architecture
from tests.support.helpers import assert_close
from tests.support.kinds import write_adapter
from tests.support.vision import picture

PATTERN = "[theor ]{40}"


def options(**more):
    sampler = genloop.Sampler(temperature=1.5, seed=3, processors=[genloop.RepetitionPenalty(1.2)])
    return {
        "sampler": sampler,
        "constraint": genloop.Regex(PATTERN),
        "stop": ["oo", lambda tokens: len(tokens) == 60],
        **more,
    }


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    root = tmp_path_factory.mktemp("combined")
    source = write_architecture(root / "source", "llava")
    modules = [f"language_model.model.layers.{layer}.mlp.up_proj" for layer in range(2)]
    adapter = write_adapter(root / "adapter", source, modules)
    model, merged = (genloop.load(each, device="cpu", precision="fp32") for each in (source, adapter / "merged"))
    reference = merged.sequence(merged.prepare("What?", images=[picture()]))
    wanted = reference.generate(**options())
    assert wanted.finish_reason == "stop" and re.fullmatch("[theor ]{4,}", wanted.text)
    assert wanted.tokens != model.sequence(model.prepare("What?", images=[picture()])).generate(**options()).tokens
    return model, adapter, wanted, reference


@pytest.mark.parametrize("way", ["sequence", "chat", "engine"])
def test_everything_at_once(case, way, tmp_path):
    model, adapter, wanted, reference = case
    drafting = options(drafter=genloop.PromptLookup(), draft_tokens=3)
    sequence = model.sequence(model.prepare("What?", images=[picture()]), adapter=adapter).fork()
    if way == "sequence":
        result = sequence.generate(**drafting)
    elif way == "chat":
        chat = genloop.Chat(model, adapter=adapter)
        result = chat.send("What?", images=[picture()], **drafting)
        sequence = chat.sequence
    else:
        engine = genloop.Engine(model)
        engine.submit("the other", max_tokens=9)
        request = engine.submit(sequence, **drafting)
        engine.run()
        result = request.result
    assert (result.tokens, result.text) == (wanted.tokens, wanted.text)
    sequence.save(tmp_path / "saved")
    restored = model.restore(tmp_path / "saved")
    restored.rewind(2)
    assert_close(restored.logits(), reference.logits_at(-3))
