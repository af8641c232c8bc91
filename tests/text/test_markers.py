"""Role markers, added tokens and a reply's markup, on today's templates and on SentencePiece."""

import pytest
from tokenizers import AddedToken

import genloop
from tests.support.helpers import edit_json, forcing
from tests.support.templates import (
    ASKED,
    TEMPLATES,
    call,
    markers_in,
    read_template,
    result,
    said,
    tool,
    write_phi3,
    write_templated,
)
from tests.support.tiny import EOS, TEMPLATE, byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint


def load(folder):
    return genloop.load(folder, device="cpu", precision="fp32")


def ids_of(model, messages, **options):
    return model.prepare(messages, **options)["input_ids"][0].tolist()


def added_among(model, ids):
    added = model.tokenizer.get_added_tokens_decoder()
    return [added[token].content for token in ids if token in added]


@pytest.fixture(scope="module")
def phi3(shared_data, tmp_path_factory):
    return load(write_phi3(tmp_path_factory.mktemp("phi3"), shared_data))


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_of_a_user_or_a_tool_becomes_a_marker(shared_data, tmp_path, name, special):
    source = read_template(shared_data, name)
    model = load(write_templated(tmp_path, source, special=special))

    def markers(text):
        called = said("assistant", "", tool_calls=[call({"city": text})])
        messages = [said("system", text), said("user", text), called, result(text)]
        return added_among(model, ids_of(model, messages, tools=[tool(description=text)]))

    assert markers("a " + " ".join(markers_in(source)) + " b") == markers("a b") != []


def test_think_stays_a_token_only_in_a_reply(shared_data, tmp_path):
    model = load(write_templated(tmp_path, read_template(shared_data, "Qwen-Qwen3-0.6B")))
    text = "<think>\nHm.\n</think>\n\nWarm."
    assert "<think>" not in added_among(model, ids_of(model, text))
    replied = ids_of(model, [ASKED, said("assistant", text)], add_generation_prompt=False)
    assert added_among(model, replied).count("<think>") == 1


def test_a_replys_channels_are_told_apart_and_rendered_again(shared_data, tmp_path):
    model = load(write_templated(tmp_path, read_template(shared_data, "openai-gpt-oss-120b")))
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Warm."
    chat = genloop.Chat(model)
    assert chat.send("Well?", **forcing(model.encode(reply))).text == reply
    assert chat.messages[-1] == said("assistant", "Warm.", thinking="Hm.")
    chat.stream("Thanks")
    wanted = "<|start|>assistant<|channel|>final<|message|>Warm.<|end|><|start|>user<|message|>Thanks<|end|>"
    assert model.decode(chat.sequence.tokens, special=True).endswith(f"Well?<|end|>{wanted}<|start|>assistant")


@pytest.mark.parametrize("marker", ["<|assistant|>\n", "<|assistant|>"])
def test_text_after_a_role_marker_gets_the_ids_of_the_whole(phi3, marker):
    prompt = f"<|user|>\nWell?<|end|>\n{marker}"
    sequence = phi3.sequence(prompt)
    assert sequence.score("Yes").tolist() == sequence.score([phi3.tokenizer.token_to_id("▁Yes")]).tolist()
    sequence.append("Sure")
    assert sequence.tokens == phi3.sequence(prompt + "Sure").tokens
    assert phi3.tokenizer.id_to_token(sequence.tokens[-1]) == "▁Sure"


@pytest.mark.parametrize("kind", ["phi3", "spaced_model", "model"])
def test_pieces_cut_at_control_tokens_get_the_ids_of_the_whole(phi3, spaced_model, model, kind):
    chosen = {"phi3": phi3, "spaced_model": spaced_model, "model": model}[kind]
    marker = "<|end|>" if kind == "phi3" else "<|im_end|>"
    pieces = ["Hello", marker, "the lo", marker, " the", marker, marker, "\nHello"]
    sequence = chosen.sequence()
    for piece in pieces:
        sequence.append(piece)
    assert sequence.tokens == chosen.sequence("".join(pieces)).tokens


def test_a_reply_starts_without_the_tokenizers_space(phi3):
    tokens = [phi3.tokenizer.token_to_id(piece) for piece in ("▁Hello", "▁there")]
    assert genloop.Chat(phi3).send("Hi", **forcing(tokens)).text == "Hello there"
    assert phi3.sequence(phi3.prepare("Hi")).generate(**forcing(tokens)).text == "Hello there"
    assert phi3.sequence("Hi").generate(**forcing(tokens)).text == " Hello there"


@pytest.mark.parametrize("edited", ["Sure", "Hello there", "Hello there, you"])
def test_the_next_turn_after_a_reply_has_the_ids_of_the_whole(phi3, edited):
    chat = genloop.Chat(phi3)
    chat.send("Hi", **forcing(phi3.encode("Hello there")))
    chat.messages[-1]["content"] = edited
    chat.stream("More")
    assert list(chat.sequence.tokens) == ids_of(phi3, chat.messages[:-1])


def test_tokens_that_only_the_config_lists(tmp_path):
    listed = {"267": {"content": "<|sep|>", "special": True}, "268": {"content": "<lookup>", "special": False}}
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(added_tokens_decoder=listed))
    model = load(tmp_path)
    assert model.encode("<|sep|><lookup>") == [267, 268]
    assert model.decode([267, 268]) == "<lookup>"


def test_a_control_token_that_is_normalized(tmp_path):
    write_checkpoint(tmp_path, tokenizer=sentencepiece_tokenizer(legacy=True))
    edit_json(tmp_path / "tokenizer.json", lambda spec: spec["added_tokens"][EOS].update(normalized=True))
    model = load(tmp_path)
    assert model.encode("the<|im_end|>") == [*model.encode("the"), EOS]


def test_an_end_token_that_only_the_tokenizers_config_names(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<|turn|>", special=True)])
    write_checkpoint(tmp_path, tokenizer=tokenizer, template=TEMPLATE.replace("<|im_end|>", "<|turn|>"))
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(eos_token="<|turn|>"))
    model = load(tmp_path)
    reply = genloop.Chat(model).send("Hi", **forcing(model.encode("a<|turn|>b")))
    assert (reply.text, reply.finish_reason) == ("a", "eos")


def test_a_message_that_is_nested_too_deeply(model):
    deep = "hi"
    for _ in range(600):
        deep = [deep]
    with pytest.raises(genloop.InputError, match="nested more than 100 levels"):
        model.prepare([ASKED, result(deep)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [len]}, "JSON schema in a dict"),
        ({"chat_template_kwargs": "x"}, "must be a dict"),
        ({"chat_template_kwargs": {"tools": []}}, "Pass it beside them"),
        ({"add_generation_prompt": "no"}, "True or False"),
        ({"enable_thinking": False}, "chat_template_kwargs"),
    ],
)
def test_bad_template_options(model, options, message):
    with pytest.raises(genloop.InputError, match=message):
        model.prepare("Hi", **options)


def test_a_reply_after_a_header_of_plain_text(shared_data, tmp_path):
    """As in the templates of Llama 2 and the first Mistral."""
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
        "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
    )
    write_phi3(tmp_path, shared_data)
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    model = load(tmp_path)
    chat = genloop.Chat(model)
    assert chat.send("Hi", **forcing(model.encode("Hello there"))).text == "Hello there"
    bias = genloop.LogitBias({model.tokenizer.token_to_id("▁Yes"): 100, model.tokenizer.token_to_id("No"): 40})
    options = {"constraint": genloop.Choice(["Yes", "No"]), "sampler": genloop.Sampler(0, processors=[bias])}
    assert chat.send("Well?", **options).parsed == "Yes"
    chat.stream("More")
    assert list(chat.sequence.tokens) == ids_of(model, chat.messages[:-1])
    assert model.sequence("Hi [/INST] so").generate(**forcing(model.encode("there"))).text == " there"
