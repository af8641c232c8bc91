"""A chat's last reply follows its stream, its sequence, `rewind` and `resume`."""

import pytest

import genloop
from tests.support.chats import contents, letters, next_turn, say, spelt
from tests.support.helpers import forcing, greedy_tokens
from tests.support.templates import said
from tests.support.tiny import EOS, sentencepiece_tokenizer, write_checkpoint


@pytest.fixture
def chat(model):
    chat = genloop.Chat(model)
    chat.send("One", **forcing([*letters(model, "Hello"), EOS]))
    chat.send("Two", **forcing([*letters(model, "the end"), EOS]))
    return chat


def test_a_retry_through_the_sequence_is_the_history(chat, model, plain):
    chat.sequence.rewind(6)
    chat.sequence.generate(**forcing([*letters(model, "ere"), EOS]))
    held = chat.sequence.tokens
    computed = next_turn(chat, plain)
    assert contents(chat) == ["One", "Hello", "Two", "there", "Next", ""]
    assert chat.sequence.tokens[: len(held)] == held
    assert computed == len(chat.sequence) - len(held) + 1


def test_a_retry_on_a_fork_that_is_assigned(chat, model, plain):
    other = chat.sequence.fork()
    other.rewind(6)
    other.append("at")
    assert contents(chat)[-1] == "the end"
    chat.sequence = other
    assert contents(chat)[-1] == "that"
    next_turn(chat, plain)


def test_text_after_the_end_token_joins_the_reply(chat, plain):
    chat.sequence.append("!")
    assert contents(chat)[-1] == "the end!"
    next_turn(chat, plain)


@pytest.mark.parametrize(("kept", "left"), [(0, "!"), (2, "He!"), (6, "Hello!")])
def test_a_rewind_into_an_earlier_reply_makes_it_the_last(chat, model, plain, kept, left):
    chat.sequence.rewind(to=model.prepare("One")["input_ids"].size + kept)
    chat.sequence.append("!")
    assert contents(chat) == ["One", left]
    next_turn(chat, plain)


@pytest.mark.parametrize(
    "change",
    [
        lambda chat: chat.sequence.rewind(10),
        lambda chat: chat.sequence.rewind(to=0),
        lambda chat: chat.sequence.append("\n<|im_start|>user\nThree<|im_end|>"),
        lambda chat: (chat.messages[-1].update(content="the end."), chat.sequence.append("!")),
    ],
)
def test_a_change_that_is_no_reply_is_not_discarded_in_silence(chat, model, plain, change):
    change(chat)
    before = (contents(chat), chat.sequence.tokens)
    for action in (lambda: chat.send("Three"), chat.reply, chat.resume, lambda: chat.rewind(1)):
        with pytest.raises(genloop.InputError, match="cannot follow"):
            action()
    assert (contents(chat), chat.sequence.tokens) == before
    for remedy in (genloop.Chat.undo, lambda twin: twin.regenerate(max_tokens=1)):
        twin = chat.fork()
        remedy(twin)
        next_turn(twin, plain)
    chat.sequence = model.sequence()
    assert contents(chat) == before[0]
    next_turn(chat, plain)


def test_clearing_both_by_hand(chat, plain):
    chat.sequence.rewind(to=0)
    chat.messages.clear()
    next_turn(chat, plain)


def test_an_edit_after_a_retry_wins(chat, plain):
    chat.sequence.rewind(3)
    chat.sequence.append("x")
    chat.messages[-1]["content"] = "Edited"
    next_turn(chat, plain)
    assert contents(chat)[3] == "Edited"


def test_rewind_and_resume(chat, model, plain):
    held = list(chat.sequence.tokens)
    chat.rewind(4)
    assert (contents(chat)[-1], list(chat.sequence.tokens)) == ("the ", held[:-4])
    more = chat.resume(max_tokens=4)
    assert list(more.tokens) == greedy_tokens(plain, held[:-4], 4)
    assert (contents(chat)[-1], more.stats.prompt_tokens) == ("the " + more.text, 0)
    for count in (-1, 9):
        with pytest.raises(genloop.InputError, match="pass 0 to 8"):
            chat.rewind(count)
    chat.undo()
    chat.rewind(3)
    assert contents(chat) == ["One", "Hel"]
    next_turn(chat, plain)


@pytest.mark.parametrize(
    ("options", "left"),
    [({}, "Hello the end"), ({"stop": "lo th"}, "Hel"), ({"stop": "he e"}, "Hello t")],
)
def test_resume_goes_on_from_the_text(model, plain, options, left):
    chat = genloop.Chat(model)
    chat.send("Hi", **options, **say(model, "Hello the end"))
    chat.resume(**forcing(model.encode("!")))
    assert spelt(chat).endswith(f"assistant\n{left}!")
    assert contents(chat) == ["Hi", f"{left}!"]
    next_turn(chat, plain)


def test_a_rewind_does_not_show_a_stop_string(model, plain):
    chat = genloop.Chat(model)
    chat.send("Hi", stop="END", **say(model, "a END"))
    chat.rewind(1)
    assert contents(chat)[-1] == "a "
    next_turn(chat, plain)


def test_half_a_character_is_completed(model, plain):
    tokens = model.encode("a🙂b")
    chat = genloop.Chat(model)
    chat.send("Hi", **forcing(tokens[:3]))
    chat.resume(**forcing(tokens[3:]))
    assert contents(chat)[-1] == "a🙂b"
    chat.rewind(2)
    assert contents(chat)[-1] == "a"
    assert chat.resume(**forcing(tokens[-2:])).text == "🙂b"
    assert contents(chat)[-1] == "a🙂b"
    next_turn(chat, plain)


@pytest.mark.parametrize("count", [3, 4], ids=["broken", "whole"])
def test_resume_keeps_a_replacement_character_that_nothing_completes(model, count):
    chat = genloop.Chat(model)
    chat.send("Hi", **forcing(model.encode("a\ufffd")[:count]))
    chat.resume(**forcing(model.encode("b")))
    assert contents(chat)[-1] == "a\ufffdb"
    assert spelt(chat).endswith("assistant\na\ufffdb")


@pytest.mark.parametrize("edits_the_prompt", [False, True])
def test_resume_goes_on_inside_a_constraint(model, edits_the_prompt):
    chat, digits = genloop.Chat(model), genloop.Regex("a[0-9]{6}z")
    chat.send("Hi", constraint=digits, max_tokens=4)
    chat.rewind(1)
    if edits_the_prompt:
        chat.messages.insert(0, said("system", "S"))
    assert chat.resume(constraint=digits).parsed == contents(chat)[-1]
    assert len(contents(chat)[-1]) == 8


@pytest.mark.parametrize("prefill", ["", "So "])
@pytest.mark.parametrize("way", ["undo", "sequence", "free", "edit"])
def test_resume_finds_its_constraint_again(model, way, prefill):
    chat, digits = genloop.Chat(model), genloop.Regex("a[0-9]{6}z")
    chat.send("Hi", constraint=digits, prefill=prefill, max_tokens=5)
    length = len(chat.sequence)
    if way == "free":
        chat.resume(**forcing(letters(model, "!!")))
        chat.rewind(3)
    elif way == "edit":
        chat.messages[-1]["content"] = contents(chat)[-1][:-2]
    else:
        chat.send("Again", constraint=digits)
        chat.undo() if way == "undo" else chat.sequence.rewind(to=length - 1)
    begun = contents(chat)[-1]
    assert len(begun) > len(prefill)
    for each in (chat.fork(), chat):
        whole = prefill + each.resume(constraint=digits).parsed
        assert contents(each) == ["Hi", whole]
        assert whole.startswith(begun)


def test_resume_starts_a_constraint_anew_after_other_text(model):
    chat, digits = genloop.Chat(model), genloop.Regex("a[0-9]{6}z")
    begun = chat.send("Hi", constraint=digits, max_tokens=4).text
    chat.resume(**forcing(letters(model, "!")))
    value = chat.resume(constraint=digits).parsed
    assert contents(chat)[-1] == f"{begun}!{value}"


@pytest.fixture(scope="module")
def gapped(tmp_path_factory):
    """Its template puts a space before a message's content, and none after the generation prompt."""
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return genloop.load(write_checkpoint(tmp_path_factory.mktemp("gapped"), template=template), device="cpu")


@pytest.mark.parametrize("rewinds", [0, 1])
@pytest.mark.parametrize("prefill", ["", "So "])
def test_resume_finds_a_value_whose_start_would_merge_with_what_precedes_it(gapped, prefill, rewinds):
    chat, word = genloop.Chat(gapped), genloop.Regex("[a-z]{3}[0-9]{4}")
    chat.send("Hi", constraint=word, prefill=prefill, **forcing(letters(gapped, "the123")))
    chat.messages[-1]["content"] = f"{prefill}the12"  # encoded anew, that has the token " the"
    if rewinds:
        chat.rewind(rewinds)
    value = chat.resume(constraint=word).parsed
    assert value.startswith("the1")
    assert contents(chat)[-1] == prefill + value


def test_resume_starts_a_constraint_anew_inside_a_shortened_prefill(model):
    chat, digits = genloop.Chat(model), genloop.Regex("[0-9]{4}")
    chat.send("Hi", constraint=digits, prefill=" the", max_tokens=2)
    chat.messages[-1]["content"] = " th"  # more tokens than the prefill had
    value = chat.resume(constraint=digits).parsed
    assert contents(chat)[-1] == f" th{value}"


def test_a_reply_that_was_rewound_to_nothing_starts_as_any_other(gapped):
    chat = genloop.Chat(gapped)
    chat.send("Hi", prefill="the", max_tokens=0)
    chat.rewind(1)
    chat.resume(**forcing(letters(gapped, " ab")))
    chat.resume(**forcing(letters(gapped, "c")))
    assert spelt(chat) == "user: Hi<|im_end|>assistant: abc"


def test_the_templates_space_before_a_reply_stays_out_of_its_message(gapped):
    model = gapped
    chat = genloop.Chat(model, messages=[said("user", "a"), said("assistant", "the end")])
    chat.rewind(1)
    chat.send("b", prefill="the", **forcing(letters(model, "Hello")))
    held = chat.sequence.tokens
    chat.send("c", prefill=" x", max_tokens=0)
    assert contents(chat) == ["a", "the en", "b", "theHello", "c", " x"]
    assert chat.sequence.tokens[: len(held)] == held
    chat.undo()
    chat.rewind(2)
    chat.resume(**forcing(letters(model, "p")))
    assert contents(chat) == ["a", "the en", "b", "theHelp"]
    assert spelt(chat) == "user: a<|im_end|>assistant: the en<|im_end|>user: b<|im_end|>assistant: theHelp"


@pytest.mark.parametrize("legacy", [False, True])
def test_nor_does_a_space_that_sentencepiece_adds_to_it(tmp_path, legacy):
    template = "{% for m in messages %}<|im_start|> {{ m.content }}<|im_end|>{% endfor %}"
    folder = write_checkpoint(tmp_path, template=template, tokenizer=sentencepiece_tokenizer(legacy))
    chat = genloop.Chat(genloop.load(folder, device="cpu", precision="fp32"))
    chat.send("a", prefill="the lo", max_tokens=0)
    assert contents(chat) == ["a", "the lo"]
    chat.rewind(1)
    assert contents(chat) == ["a", "the"]


def test_a_reply_that_the_user_wrote(model, plain):
    messages = [said("user", "Hi"), said("assistant", "Hello the")]
    prompt = model.prepare(messages, continue_final_message=True)["input_ids"][0].tolist()
    chat = genloop.Chat(model, messages=messages)
    assert list(chat.fork().resume(max_tokens=3).tokens) == greedy_tokens(plain, prompt, 3)
    chat.rewind(1)
    assert (contents(chat), list(chat.sequence.tokens)) == (["Hi", "Hello"], prompt[:-1])


def test_with_sentencepiece_no_space_is_lost_or_added(spaced_model):
    model = spaced_model
    chat = genloop.Chat(model)
    chat.send("Hello", **say(model, "the lo"))
    chat.rewind(2)
    chat.resume(**forcing(model.encode("Hel")))
    assert contents(chat)[-1] == "the Hel"
    assert chat.regenerate(prefill="the", **forcing(model.encode("lo"))).text == " lo"
    assert contents(chat)[-1] == "the lo"


def test_the_reply_follows_its_stream(model, plain):
    chat = genloop.Chat(model)
    stream = chat.stream("Hi", stop="yz", **forcing(letters(model, "abcdxyq")))
    message = chat.messages[-1]
    for _ in range(4):
        next(stream)
    stream.rewind(2)
    assert message["content"] == "ab"
    next(stream), next(stream)
    assert message["content"] == "abx"
    assert stream.cancel().text == message["content"] == "abxy"
    next_turn(chat, plain)
    with pytest.raises(genloop.InputError, match="chat was changed"):
        stream.rewind(1)


def test_a_with_block_ends_the_reply(model):
    chat = genloop.Chat(model)
    with chat.stream("Hi", stop="bc", **say(model, "abc")) as stream:
        message = chat.messages[-1]
        next(stream), next(stream)
    assert message["content"] == "ab"


@pytest.mark.parametrize("is_rewound", [False, True])
def test_the_end_of_a_stream_does_not_overwrite_an_edit(model, plain, is_rewound):
    chat = genloop.Chat(model)
    with chat.stream("Hi", stop="bc", **say(model, "abc")) as stream:
        next(stream), next(stream)
        if is_rewound:
            chat.sequence.rewind(2)
        chat.messages[-1]["content"] = "Edited"
    assert contents(chat)[-1] == "Edited"
    next_turn(chat, plain)
    assert contents(chat)[1] == "Edited"


def test_a_finished_stream_does_not_undo_a_retry(model):
    chat = genloop.Chat(model)
    stream = chat.stream("Hi", **say(model, "abc"))
    stream.finish()
    chat.sequence.rewind(2)
    assert contents(chat)[-1] == "ab"
    stream.cancel()
    assert contents(chat)[-1] == "ab"
