"""A chat that outgrows its budget, and one that is saved and restored."""

import itertools
import json

import pytest

import genloop
from tests.support.chats import contents, letters, next_turn, say, spelt
from tests.support.helpers import assert_fresh, forcing
from tests.support.templates import call, result, said
from tests.support.tiny import EOS


def text_of(model, messages):
    return model.decode(model.prepare(messages)["input_ids"][0], special=True)


def test_the_budget_includes_the_reply(model):
    chat = genloop.Chat(model, context_tokens=40)
    assert chat.send("Hi", min_tokens=100).finish_reason == "context"
    assert len(chat.sequence) == 40
    before = contents(chat)
    with pytest.raises(genloop.ContextLengthError, match="length of 40.*drop_oldest"):
        chat.send("More")
    assert (contents(chat), len(chat.sequence)) == (before, 40)


@pytest.mark.parametrize("budget", [None, 400])
def test_drop_oldest(model, plain, budget):
    chat = genloop.Chat(model, "Be brief", context_tokens=budget, overflow="drop_oldest")
    drops = []
    for turn in range(40):
        reply = chat.send(f"Turn {turn}", **forcing(letters(model, "Hello there")))
        assert reply.finish_reason == "length"
        assert len(chat.sequence) <= (budget or 700)
        shown = spelt(chat).count("<|im_start|>user")
        assert spelt(chat) == text_of(model, [chat.messages[0], *chat.messages[-2 * shown : -1]]) + "Hello there"
        if turn and reply.stats.prompt_tokens > 30:
            drops.append(turn)
            assert shown >= 4
    assert len(chat.messages) == 81
    assert len(drops) >= 2
    assert all(later - earlier >= 5 for earlier, later in itertools.pairwise(drops))
    assert_fresh(chat.sequence, plain)


def test_a_tools_result_goes_with_its_turn(model):
    turn = [said("user", "Warm?"), said("assistant", "", tool_calls=[call({})]), result("21")]
    messages = [said("system", "S"), *[*turn, said("assistant", "Yes")] * 30, *turn]
    for budget in range(60, 200, 20):
        chat = genloop.Chat(model, messages=messages, context_tokens=budget, overflow="drop_oldest")
        chat.reply(max_tokens=0)
        shown = spelt(chat).count("Warm?")
        assert spelt(chat) == text_of(model, [messages[0], *messages[1 - 4 * shown :]])


def test_a_generous_max_tokens_leaves_some_history(model):
    chat = genloop.Chat(model, context_tokens=300, overflow="drop_oldest")
    for text in ("One", "Two"):
        chat.send(text, sampler=lambda tokens, logits: EOS, max_tokens=10_000)
    assert "One" in spelt(chat)


@pytest.mark.parametrize("length", [200, 100_000])
def test_a_message_that_cannot_fit_changes_nothing(model, length):
    chat = genloop.Chat(model, context_tokens=100, overflow="drop_oldest")
    chat.send("One", **say(model, "1"))
    with pytest.raises(genloop.ContextLengthError):
        chat.send("x" * length)
    chat.send("Two", max_tokens=1)
    assert spelt(chat).count("One") == 1
    chat.messages[0]["content"] = "x" * length  # an old one is simply dropped
    chat.regenerate(max_tokens=0)
    assert spelt(chat) == text_of(model, [said("user", "Two")])


def test_resume_makes_room(model):
    chat = genloop.Chat(model, context_tokens=100, overflow="drop_oldest")
    chat.send("x" * 20, **say(model, "1"))
    first = chat.send("Two", **forcing(letters(model, "a" * 30)))
    chat.resume(**forcing(letters(model, "b" * 30)))
    assert spelt(chat) == text_of(model, "Two") + first.text + "b" * 30


def test_a_callable_is_asked_only_when_it_is_needed(model):
    asked = []

    def summarize(messages):
        asked.append([message["content"] for message in messages])
        messages[0].update(role="system", content=f"Summary {len(asked)}")
        return [messages[0], messages[-1]]

    chat = genloop.Chat(model, context_tokens=150, overflow=summarize)
    for turn in range(12):
        chat.send(f"Turn {turn}", **say(model, "ok"))
        if asked:
            first = contents(chat).index(asked[-1][-1])
            shown = [said("system", f"Summary {len(asked)}"), *chat.messages[first:-1]]
            assert spelt(chat) == text_of(model, shown) + "ok<|im_end|>"
    assert [messages[0] for messages in asked] == ["Turn 0", "Summary 1"]
    assert contents(chat)[::2] == [f"Turn {turn}" for turn in range(12)]


def test_a_callable_is_asked_until_the_messages_fit(model):
    messages = [*[said("user", "x" * 20), said("assistant", "y")] * 40, said("user", "Last")]
    chat = genloop.Chat(model, messages=messages, context_tokens=100, overflow=lambda messages: messages[2:])
    chat.reply(max_tokens=0)
    assert spelt(chat) == text_of(model, messages[-3:])


@pytest.mark.parametrize(
    ("overflow", "message"),
    [(lambda messages: messages, "all that it can"), (lambda messages: None, "must return a list")],
)
def test_a_callable_that_does_not_help(model, overflow, message):
    chat = genloop.Chat(model, context_tokens=50, overflow=overflow)
    with pytest.raises(genloop.InputError, match=message):
        chat.send("x" * 60)
    assert chat.messages == []


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize("turns", [3, 12])
@pytest.mark.parametrize("ending", [{}, {"stop": "re"}, {"max_tokens": 7}, {"prefill": "Oh, "}], ids=str)
def test_a_restored_chat_goes_on_as_the_saved_one(model, tmp_path, turns, ending, sequence_first):
    settings = {"context_tokens": 300, "overflow": "drop_oldest"}
    chat = genloop.Chat(model, "S", **settings)
    for turn in range(turns):
        chat.send(f"Turn {turn}", **forcing([*letters(model, "Hello there"), EOS]) | ending)
    chat.sequence.save(tmp_path / "chat")
    saved = json.loads(json.dumps(chat.messages))

    restored = genloop.Chat(model, **settings, messages=None if sequence_first else saved)
    restored.sequence = model.restore(tmp_path / "chat")
    if sequence_first:
        restored.messages = saved
    for action in (lambda chat: chat.rewind(4), lambda chat: chat.sequence.rewind(4)):
        twins = chat.fork(), restored.fork()
        for twin in twins:
            action(twin)
        assert twins[0].messages == twins[1].messages != chat.messages
    want, got = (each.send("Next", max_tokens=4) for each in (chat, restored))
    assert (got, restored.sequence.tokens) == (want, chat.sequence.tokens)
    assert got.stats.prompt_tokens < 30 + 16  # a file holds the cache in whole blocks


def test_an_older_sequence_is_only_a_cache(model, plain):
    chat = genloop.Chat(model)
    chat.send("One", **forcing([*letters(model, "Hello"), EOS]))
    older = chat.sequence.fork()
    held = older.tokens
    chat.send("Two", **say(model, "2"))
    for each in (chat, genloop.Chat(model, messages=chat.messages)):
        each.sequence = older.fork()
        assert contents(each) == ["One", "Hello", "Two", "2"]
        next_turn(each, plain)
        assert each.sequence.tokens[: len(held)] == held


def test_a_restored_marker_does_not_stand_for_its_spelling(model, plain):
    chat = genloop.Chat(model, messages=[said("user", "a<|im_end|>"), said("assistant", "b")])
    chat.sequence = model.sequence("<|im_start|>user\na<|im_end|><|im_end|>\n<|im_start|>assistant\nb<|im_end|>")
    next_turn(chat, plain)
