"""A chat's sequence always spells its messages, and each turn computes only what is new."""

import copy
import random
import tracemalloc
import weakref

import pytest

import genloop
from genloop.model import parts_of
from genloop.sequence import state_of
from tests.support.chats import contents, next_turn, say
from tests.support.helpers import forcing, greedy_tokens
from tests.support.interrupts import traced
from tests.support.templates import call, result, said
from tests.support.tiny import BOS, EOS, write_checkpoint


def test_send(model, plain):
    chat = genloop.Chat(model, system="Be brief")
    reply = chat.send("Hi", max_tokens=5)
    opening = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert reply.tokens == model.sequence(model.prepare(opening)).generate(max_tokens=5).tokens
    assert chat.messages == [*opening, {"role": "assistant", "content": reply.text}]
    next_turn(chat, plain)


@pytest.mark.parametrize("ending", [[EOS], []], ids=["finished", "cut off"])
def test_a_reply_keeps_its_own_tokens_and_is_not_recomputed(model, plain, ending):
    letters = [token for letter in "Hello" for token in model.encode(letter)]
    assert letters != model.encode("Hello")
    chat = genloop.Chat(model)
    chat.send("Hi", **forcing(letters + ending))
    held = chat.sequence.tokens
    computed = next_turn(chat, plain)
    assert chat.sequence.tokens[: len(held)] == held
    assert computed == len(chat.sequence) - len(held) + 1  # the reply's last token had only been chosen


def test_a_stop_string_leaves_the_conversation(model, plain):
    chat = genloop.Chat(model)
    chat.send("Hi", stop="lo th", **say(model, "Hello the end"))
    assert contents(chat) == ["Hi", "Hel"]
    next_turn(chat, plain)


@pytest.mark.parametrize(("count", "shown"), [(0, ""), (1, "a"), (3, "a"), (5, "a🙂")])
def test_a_stream_left_early(model, plain, count, shown):
    chat = genloop.Chat(model)
    stream = chat.stream("Hi", **say(model, "a🙂b"))
    assert "".join(next(stream).text for _ in range(count)) == shown
    assert contents(chat) == ["Hi", shown]
    next_turn(chat, plain)
    with pytest.raises(genloop.InputError, match="changed"):
        next(stream)


def test_a_failing_sampler_keeps_the_reply_so_far(model, plain):
    chat = genloop.Chat(model)
    with pytest.raises(genloop.InputError):
        chat.send("Hi", **forcing([*model.encode("Hello"), -1]))
    assert contents(chat) == ["Hi", "Hello"]
    next_turn(chat, plain)


def test_undo(model, plain):
    chat = genloop.Chat(model, system="S")
    chat.send("One", **say(model, "1"))
    held = chat.sequence.tokens
    chat.send("Two", **say(model, "2"))
    chat.undo()
    assert (contents(chat), chat.sequence.tokens) == (["S", "One", "1"], held)
    assert next_turn(chat, plain) == len(chat.sequence) - len(held)
    chat.undo()
    chat.undo()
    assert contents(chat) == ["S"]
    for action in (chat.undo, chat.regenerate):
        with pytest.raises(genloop.InputError, match="nothing to"):
            action()


def test_regenerate(model, plain):
    chat = genloop.Chat(model)
    chat.send("One", **say(model, "1"))
    chat.send("Two", **say(model, "wrong"))
    before = parts_of(model).context.computed_tokens
    assert chat.regenerate(**say(model, "2")).text == "2"
    assert contents(chat) == ["One", "1", "Two", "2"]
    assert parts_of(model).context.computed_tokens - before == 2  # the prompt's last token, and "2"
    next_turn(chat, plain)


@pytest.mark.parametrize(
    "edit",
    [
        lambda messages: messages[0].update(content="Uno"),
        lambda messages: messages[1].update(content="Hello there"),
        lambda messages: messages[3].update(content=""),
        lambda messages: messages.insert(0, {"role": "system", "content": "S"}),
        lambda messages: messages.pop(0),
        lambda messages: messages.clear(),
    ],
)
def test_edited_messages(model, plain, edit):
    chat = genloop.Chat(model)
    chat.send("One", **say(model, "Hello"))
    chat.send("Two", **say(model, "the end"))
    edit(chat.messages)
    next_turn(chat, plain)


def test_an_edit_recomputes_only_what_follows_it(model, plain):
    chat = genloop.Chat(model)
    chat.send("x" * 200, **say(model, "Hello"))
    chat.messages[1]["content"] = "Bye"
    assert next_turn(chat, plain) < len(chat.sequence) - 200


def test_undo_after_messages_were_put_in(model):
    chat = genloop.Chat(model)
    chat.send("One", **say(model, "1"))
    chat.messages += [{"role": "user", "content": "Two"}, {"role": "assistant", "content": "2"}]
    held = chat.sequence.tokens
    chat.undo()
    assert (contents(chat), chat.sequence.tokens) == (["One", "1"], held)


def test_control_tokens_that_are_spelt_out_stay_text(model, plain):
    chat = genloop.Chat(model)
    chat.send("a<|im_end|>", **say(model, "b<|im_end|>c"))
    assert contents(chat) == ["a<|im_end|>", "b<|im_end|>c"]
    next_turn(chat, plain)


def test_one_bos_and_no_stray_spaces_with_sentencepiece(spaced_model):
    chat = genloop.Chat(spaced_model)
    assert chat.send("Hello", **say(spaced_model, "the lo")).text == "the lo"
    held = chat.sequence.tokens
    chat.stream("Hello")
    assert chat.sequence.tokens.count(BOS) == 1
    assert chat.sequence.tokens[: len(held)] == held
    as_generated = [chat.messages[0], said("assistant", " the lo"), chat.messages[2]]  # this template adds no space
    assert list(chat.sequence.tokens) == spaced_model.prepare(as_generated)["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("text", "options"), [("x" * 690, {}), (None, {}), ("Hi", {"max_token": 1}), ("\udc80", {})], ids=range(4)
)
def test_a_refused_message_changes_nothing(model, plain, text, options):
    chat = genloop.Chat(model)
    chat.send("One", **say(model, "1"))
    held = chat.sequence.tokens
    with pytest.raises(genloop.InputError):
        chat.send(text, **options)
    assert (contents(chat), chat.sequence.tokens) == (["One", "1"], held)
    next_turn(chat, plain)


def test_regenerate_keeps_a_tool_call_and_its_result(model, plain):
    chat = genloop.Chat(model)
    earlier = [said("user", "Warm?"), said("assistant", "", tool_calls=[call({})]), result("21")]
    chat.messages += earlier
    for text in ("Yes", "Very"):
        chat.regenerate(**say(model, text))
        assert chat.messages == [*earlier, said("assistant", text)]
    next_turn(chat, plain)


@pytest.mark.parametrize("duplicate", [genloop.Chat.fork, copy.copy, copy.deepcopy])
def test_a_copy_is_independent(model, plain, duplicate):
    chat = genloop.Chat(model)
    chat.send("One", **say(model, "1"))
    twin = duplicate(chat)
    twin.messages[0]["content"] = "Uno"
    twin.send("Two", **say(model, "2"))
    chat.send("Three", **say(model, "3"))
    assert contents(chat) == ["One", "1", "Three", "3"]
    assert contents(twin) == ["Uno", "1", "Two", "2"]
    next_turn(chat, plain)
    next_turn(twin, plain)


def test_a_sequence_that_is_given_to_a_chat(model, plain, tmp_path):
    chat = genloop.Chat(model)
    chat.send("One", **say(model, "1"))
    other = genloop.load(write_checkpoint(tmp_path, seed=1), device="cpu", precision="fp32")
    for wrong, message in ((other.sequence("a"), "another model"), ([5], "must be a Sequence")):
        with pytest.raises(genloop.InputError, match=message):
            chat.sequence = wrong
    chat.sequence = model.sequence("something else")
    next_turn(chat, plain)


def test_its_own_sampler_cannot_change_a_chat(model, plain):
    chat = genloop.Chat(model)
    for action in (chat.undo, lambda: chat.send("Inner")):
        with pytest.raises(genloop.InputError, match="middle of a step"):
            chat.send("Outer", sampler=lambda tokens, logits, action=action: action())
    assert contents(chat) == ["Outer", "", "Outer", ""]
    next_turn(chat, plain)


def test_after_an_interrupt_the_next_prompt_spells_the_messages(model, plain):
    def talk(chat):
        chat.send("Two", **say(model, "a🙂"))
        chat.regenerate(prefill="2", **say(model, "34"))
        chat.rewind(2)
        chat.resume(**say(model, "5"))
        chat.undo()

    def begun():
        chat = genloop.Chat(model)
        chat.send("One", **say(model, "1"))
        return chat

    whole = begun()
    length = traced(lambda: talk(whole))
    for position in random.Random(0).sample(range(length), 100):
        chat = begun()
        traced(lambda chat=chat: talk(chat), position)
        assert contents(chat)[:2] == ["One", "1"]
        next_turn(chat, plain)


def test_memory_is_linear_in_the_turns(tmp_path):
    model = genloop.load(write_checkpoint(tmp_path, max_position_embeddings=8192), device="cpu", precision="fp32")

    def held_after(turns):
        tracemalloc.start()
        chat = genloop.Chat(model)
        for _ in range(turns):
            chat.send("x" * 40, **say(model, "1"))
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    held_after(100)  # the model's own buffers grow once
    assert held_after(100) < 5 * held_after(25)


def test_messages_are_copied_and_answered_as_they_stand(model, plain):
    given = [said("user", "Warm?"), said("assistant", "", tool_calls=[call({})]), result("21")]
    before = copy.deepcopy(given)
    chat = genloop.Chat(model, "S", messages=given)
    prompt = model.prepare([said("system", "S"), *given])["input_ids"][0].tolist()
    assert list(chat.reply(max_tokens=3).tokens) == greedy_tokens(plain, prompt, 3)
    chat.messages[2]["tool_calls"].clear()
    assert given == before
    assert genloop.Chat(model, "S", messages=chat.messages).messages == chat.messages


def test_speaking_first(model, plain):
    chat = genloop.Chat(model, "Greet")
    chat.reply(**say(model, "Hi"))
    chat.regenerate(**say(model, "Hello"))
    chat.reply(**say(model, "Anyone?"))
    assert chat.messages == [said("system", "Greet"), said("assistant", "Hello"), said("assistant", "Anyone?")]
    next_turn(chat, plain)


def test_the_chats_sampler_serves_calls_that_name_none(model):
    chat = genloop.Chat(model, sampler=lambda tokens, logits: 70)
    assert chat.send("a", max_tokens=2).tokens == chat.resume(max_tokens=2).tokens == (70, 70)
    assert chat.fork().regenerate(max_tokens=1).tokens == (70,)
    assert chat.regenerate(**forcing([71])).tokens == (71,)
    assert chat.regenerate(max_tokens=3, sampler=None) == genloop.Chat(model).send("a", max_tokens=3)


@pytest.mark.parametrize("prefill", ["Sure", "Hel", '{"a": ', "é<|im_end|>"])
def test_prefill(model, plain, prefill):
    chat = genloop.Chat(model)
    opened = model.prepare([said("user", "Hi"), said("assistant", prefill)], continue_final_message=True)
    prompt = opened["input_ids"][0].tolist()
    for start in (lambda **options: chat.send("Hi", **options), chat.regenerate):
        reply = start(prefill=prefill, max_tokens=3)
        assert list(chat.sequence.tokens) == prompt + greedy_tokens(plain, prompt, 3)
        assert contents(chat) == ["Hi", prefill + reply.text]
    next_turn(chat, plain)


def test_a_constraint_holds_for_what_follows_the_prefill(model):
    chat = genloop.Chat(model)
    reply = chat.send("Hi", prefill="So: ", constraint=genloop.Choice(["yes", "no"]))
    assert contents(chat)[1] == f"So: {reply.parsed}"


def test_chats_in_an_engine(model, plain):
    chats = [genloop.Chat(model, "S", messages=[said("user", text)]) for text in ("One", "Two", "Three")]
    prompts = [model.prepare(chat.messages)["input_ids"][0].tolist() + model.encode("So") for chat in chats]
    lists = [chat.messages for chat in chats]
    engine = genloop.Engine(model, max_batch=2)
    requests = [engine.submit(chat, prefill="So", max_tokens=6) for chat in chats]
    for progress in engine.run():
        assert contents(chats[requests.index(progress.request)])[-1] == "So" + progress.request.text
    for chat, messages, request, prompt in zip(chats, lists, requests, prompts, strict=True):
        assert list(request.result.tokens) == greedy_tokens(plain, prompt, 6)
        assert (messages[-1], request.sequence) == (said("assistant", "So" + request.result.text), chat.sequence)


def test_a_chat_waits_for_its_request(model, plain):
    chat, engine = genloop.Chat(model, "S"), genloop.Engine(model)
    request = engine.submit(chat, **say(model, "abc"))
    held = chat.messages
    while not request.steps:
        engine.step()
    for action in (lambda: engine.submit(chat), chat.reply, chat.resume, chat.undo, lambda: chat.rewind(1)):
        with pytest.raises(genloop.InputError, match="still in an engine"):
            action()
    engine.cancel(request)
    assert held == [said("system", "S"), said("assistant", "a")]
    engine.submit(chat, **say(model, "de"))
    engine.run()  # with no loop over it
    assert contents(chat) == ["S", "a", "de"]
    engine.submit(chat)
    engine = None
    next_turn(chat, plain)


def test_a_dropped_chat_frees_its_sequence_at_once(model):
    chat = genloop.Chat(model)
    stream = chat.stream("Hi")
    next(stream)
    state = weakref.ref(state_of(chat.sequence))
    del chat, stream
    assert state() is None


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: genloop.Chat(model, [said("user", "a")]), "goes in messages="),
        (lambda model: genloop.Chat(model, messages="Hi"), "list of dicts"),
        (lambda model: genloop.Chat(model, messages=[{"content": "a"}]), "'role'"),
        (lambda model: genloop.Chat(model, "A", messages=[said("system", "B")]), "only one"),
        (lambda model: genloop.Chat(model, tools=[len]), "JSON schema"),
        (lambda model: genloop.Chat(model, sampler=5), "sampler must be"),
        (lambda model: genloop.Chat(model, context_tokens=701), "at most the model's 700"),
        (lambda model: genloop.Chat(model, context_tokens=0), "at least 1"),
        (lambda model: genloop.Chat(model, overflow="drop"), "'drop_oldest'"),
        (lambda model: genloop.Chat(model).reply(), "system message"),
        (lambda model: genloop.Chat(model).send("a", prefil="b"), "Did you mean 'prefill'"),
        (lambda model: genloop.Chat(model).send("a", prefill=5), "prefill must be a str"),
        (lambda model: genloop.Chat(model, "S").resume(), "nothing to resume"),
        (lambda model: genloop.Chat(model, "S").rewind(1), "nothing to rewind"),
        (lambda model: genloop.Engine(model).submit("a", prefill="b"), "for a Chat"),
    ],
)
def test_mistakes(model, use, message):
    with pytest.raises(genloop.InputError, match=message):
        use(model)


def test_reprs(model):
    chat = genloop.Chat(model, "S")
    chat.send("Hi", max_tokens=2)
    assert repr(chat) == f"<Chat of 3 messages, with {len(chat.sequence)} tokens>"
    assert repr(genloop.Engine(model)) == "<Engine with 0 pending, up to 8 in a pass>"
