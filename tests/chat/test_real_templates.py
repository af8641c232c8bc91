"""Chats on real templates, most of which render a reply in another way once a later turn follows it."""

import functools

import pytest

import genloop
from genloop.arrays import shared_length
from tests.support.chats import Recorder, letters, spelt
from tests.support.helpers import forcing
from tests.support.templates import TEMPLATES, read_template, said, tool, write_phi3, write_templated

QWEN3 = "Qwen-Qwen3-0.6B"
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Warm."
THOUGHTFUL = {
    QWEN3: "<think>\nHm.\n</think>\n\nWarm.",
    "Qwen3.5-4B": "Hm.\n</think>\n\nWarm.",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "Hm.</think>Warm.",
    "openai-gpt-oss-120b": HARMONY,
}


@pytest.fixture(scope="module")
def templated(shared_data, tmp_path_factory):
    @functools.cache
    def load(name):
        folder = write_templated(tmp_path_factory.mktemp("templated"), read_template(shared_data, name))
        return genloop.load(folder, device="cpu", precision="fp32", prefix_reuse=False)

    return load


def prompt_of(model, messages, **options):
    return model.prepare(messages, **options)["input_ids"][0].tolist()


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_variables_and_prefill(templated, name):
    model = templated(name)
    options = {"tools": [tool()], "chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May"}}
    chat = genloop.Chat(model, "S", **options)
    reply = model.encode(" warm")
    chat.send("Well?", prefill="It is", **forcing(reply))
    opened = [*chat.messages[:2], said("assistant", "It is")]
    assert list(chat.sequence.tokens) == prompt_of(model, opened, continue_final_message=True, **options) + reply
    assert chat.messages[-1] == said("assistant", "It is warm")
    chat.stream("Thanks")
    assert list(chat.sequence.tokens) == prompt_of(model, chat.messages[:-1], **options)


@pytest.mark.parametrize("name", THOUGHTFUL)
def test_stripped_thinking_costs_only_what_follows_it(templated, name):
    model, sampler = templated(name), Recorder()
    chat = genloop.Chat(model, "S" * 100, sampler=sampler, chat_template_kwargs={"enable_thinking": True})
    tokens = model.encode(THOUGHTFUL[name])
    for turn in range(4):
        held = chat.sequence.tokens
        reply = chat.send(f"Turn {turn}", **sampler.will_choose(tokens))
        prompt, _, state = sampler.calls[0]
        assert prompt == prompt_of(model, chat.messages[:-1], chat_template_kwargs={"enable_thinking": True})
        assert spelt(chat).count("Hm.") == 1
        assert reply.stats.prompt_tokens == len(prompt) - shared_length(held, prompt)
        assert state == tuple(tokens * turn)
    chat.undo()
    chat.resume(**sampler.will_choose(model.encode("!")))
    assert (chat.messages[-1]["content"][-6:], sampler.calls[0][2]) == ("Warm.!", tuple(tokens * 3))


def test_a_prefill_may_open_the_thinking(templated):
    model = templated(QWEN3)
    chat = genloop.Chat(model)
    chat.stream("Hi", prefill="<think>\nSo")
    assert list(chat.sequence.tokens) == prompt_of(model, "Hi") + model.encode("<think>\nSo")


def test_a_rewind_into_another_channel(templated):
    model = templated("openai-gpt-oss-120b")
    chat = genloop.Chat(model)
    chat.send("Hi", **forcing(model.encode(HARMONY)))
    tail = model.encode(HARMONY[HARMONY.index("m.<") :])
    chat.rewind(len(tail))
    assert chat.messages[-1] == said("assistant", "", thinking="H")
    chat.resume(**forcing(tail))
    assert chat.messages[-1] == said("assistant", "Warm.", thinking="Hm.")
    chat.rewind(len(model.encode(HARMONY)))
    assert chat.messages[-1] == said("assistant", "")


def test_phi3_with_a_prefill_and_restored(shared_data, tmp_path):
    model = genloop.load(write_phi3(tmp_path, shared_data), device="cpu", precision="fp32")
    chat = genloop.Chat(model)
    there = [model.tokenizer.token_to_id(piece) for piece in ("▁th", "er", "e")]
    assert chat.send("Hi", prefill="Hello", **forcing(there)).text == " there"
    opened = prompt_of(model, [said("user", "Hi"), said("assistant", "Hello")], continue_final_message=True)
    assert (list(chat.sequence.tokens), chat.messages[-1]["content"]) == (opened + there, "Hello there")
    chat.send("More", **forcing(letters(model, "ab")))
    restored = genloop.Chat(model, messages=chat.messages)
    restored.sequence = chat.sequence.fork()
    for each in (chat, restored):
        each.stream("Last")
    assert restored.sequence.tokens == chat.sequence.tokens
