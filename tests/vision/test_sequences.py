"""Everything that a sequence can do, with images in it, against plain runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genloop
from genloop.model import parts_of
from tests.support.helpers import assert_close, forcing, some_tokens
from tests.support.plain import log_softmax
from tests.support.vision import IMAGE, picture

RED, BLUE = np.full((30, 40, 3), (255, 0, 0), np.uint8), np.full((30, 40, 3), (0, 0, 255), np.uint8)


def ask(model, *images, text="What?"):
    small = {"resolution": 336} if parts_of(model).manifest.family == "phi3v" else {}
    return model.prepare(text, images=images, **small)


def test_each_kind_equals_plain_runs(any_kind):
    model, plain = any_kind.model, any_kind.plain
    inputs = model.prepare("What?", images=[picture(0), picture(1, 20, 50)], max_tiles=3)
    seq, more = model.sequence(inputs), some_tokens(3)
    assert 0 <= min(seq.tokens) <= max(seq.tokens) < model.vocab_size
    assert seq.text.startswith("user\n")
    rows = list(seq.logits(last=len(seq)))
    for token in more:
        seq.append(token)
        rows.append(seq.logits())
    assert_close(rows, plain.of(inputs, more))
    text = model.prepare("No picture.")
    assert list(text) == ["input_ids"]
    assert_close(model.sequence(text).logits(), plain.of(text)[-1])


def test_red_then_blue_with_the_same_ids(any_kind):
    model, plain = any_kind.model, any_kind.plain
    red, blue = ask(model, RED), ask(model, BLUE)
    np.testing.assert_array_equal(red["input_ids"], blue["input_ids"])
    seq = model.sequence(red)
    seen_red = seq.logits()
    seq.rewind(to=0)
    seq.append(blue)
    assert_close(seq.logits(), plain.of(blue)[-1])
    assert np.abs(seq.logits() - seen_red).max() > 0.1


def test_rewinding_to_every_length_and_appending_another_image(either):
    model, plain = either.model, either.plain
    first, second = ask(model, picture(0)), ask(model, picture(1))
    whole = model.sequence(first)
    whole.logits()
    for length in range(len(whole), 0, -3):
        whole.rewind(to=length)
        assert_close(whole.logits(), plain.logits(whole.tokens, plain.placed(first))[-1])
        seq, kept = whole.fork(), {at: row for at, row in plain.placed(first).items() if at < length}
        seq.append(second)
        assert_close(seq.logits(), plain.logits(seq.tokens, kept | plain.placed(second, length))[-1])


@pytest.mark.parametrize("kind", ["idefics3", "mobius"])
def test_an_image_token_appended_after_a_rewind_is_only_a_token(pipelines, kind):
    tiled = pipelines(kind)
    inputs = ask(tiled.model, picture())
    seq, inside = tiled.model.sequence(inputs), np.flatnonzero(inputs["input_ids"][0] == IMAGE)[2]
    seq.logits()
    seq.rewind(to=int(inside))
    seq.append([IMAGE, 9])
    kept = {at: row for at, row in tiled.plain.placed(inputs).items() if at < inside}
    assert_close(seq.logits(), tiled.plain.logits(seq.tokens, kept)[-1])


def test_scoring_content_with_an_image(either):
    inputs, seq = ask(either.model, picture()), either.model.sequence([5, 6])
    ids = inputs["input_ids"][0]
    rows = either.plain.logits([5, 6, *ids], either.plain.placed(inputs, 2))[1:-1]
    assert_close(seq.score(inputs), log_softmax(rows)[np.arange(len(ids)), ids])
    assert_close(seq.logits(), either.plain.logits([5, 6])[-1])


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_saving(either, tmp_path, encoded, kernels):
    inputs = ask(either.model, picture(0), picture(1))
    seq = either.model.sequence(inputs)
    seq.logits()
    seq.save(tmp_path / "saved")
    other = genloop.load(either.folder, device="cpu", kernels=kernels)
    runs, restored, want = encoded(other), other.restore(tmp_path / "saved"), either.plain.of(inputs, [7])
    restored.append(7)
    assert_close(restored.logits(), want[-1])
    assert_close(restored.logits(last=len(restored)), want)
    assert not runs


@pytest.mark.parametrize("kind", ["idefics3", "idefics", "transformers.js", "mobius"])
def test_batches(pipelines, kind):
    model, plain = pipelines(kind).model, pipelines(kind).plain
    prompts = [ask(model, RED), ask(model, BLUE), model.prepare("Hi"), ask(model, picture(), RED, text="And these?")]
    assert_close(model.logits(map(model.sequence, prompts)), [plain.of(prompt)[-1] for prompt in prompts])
    assert [each.tokens for each in model.generate(prompts, max_tokens=4)] == [plain.greedy(p, 4) for p in prompts]


def test_an_engine_that_sets_requests_aside(either):
    engine, prompts = (
        genloop.Engine(either.model, cache_bytes=40_000),
        [ask(either.model, picture(n)) for n in range(3)],
    )
    requests = [engine.submit(prompt, max_tokens=8) for prompt in prompts]
    list(engine.run())
    assert [request.result.tokens for request in requests] == [either.plain.greedy(prompt, 8) for prompt in prompts]


def test_prefixes_are_shared_by_content(either):
    model = genloop.load(either.folder, device="cpu", prefix_reuse=True)
    prompts = [ask(model, RED, text="Who?"), ask(model, RED.copy(), text="Why?"), ask(model, BLUE, text="Why?")]
    results = [model.generate([prompt], max_tokens=3)[0] for prompt in prompts]
    assert [result.tokens for result in results] == [either.plain.greedy(prompt, 3) for prompt in prompts]
    first, same, other = (result.stats.prompt_tokens for result in results)
    assert same < other < first


def test_constraints(either):
    inputs, answers = ask(either.model, picture()), ["a", "b", "c", "d"]
    result = either.model.sequence(inputs).generate(constraint=genloop.Choice(answers))
    logits = either.plain.of(inputs)[-1]
    assert result.text == max(answers, key=lambda answer: logits[either.model.encode(answer)[0]])


def test_drafters(either):
    inputs = ask(either.model, picture())
    want = either.plain.greedy(inputs, 10)

    class HalfRight:
        def propose(self, tokens, limit):
            done = len(tokens) - inputs["input_ids"].size
            return [*want[done : done + 2], IMAGE, 5][:limit]

    for drafter in (HalfRight(), genloop.PromptLookup(), genloop.DraftModel(either.model)):
        assert either.model.sequence(inputs).generate(10, drafter=drafter, draft_tokens=4).tokens == want


def test_beams(either):
    inputs = ask(either.model, picture())
    beams = genloop.beam_search(either.model.sequence(inputs), 3, 4, length_penalty=0)
    assert len({beam.tokens for beam in beams}) == 3
    for beam in beams:
        rows = log_softmax(either.plain.of(inputs, beam.tokens)[-1 - len(beam.tokens) : -1])
        assert_close(beam.score, rows[np.arange(len(rows)), beam.tokens].sum())


def test_threads_share_an_image(either, encoded):
    runs, image = encoded(either.model), picture(77)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda _: either.model.sequence(ask(either.model, image)).logits(), range(4)))
    assert_close(rows, [either.plain.of(ask(either.model, image))[-1]] * 4)
    assert len(runs) == (5 if either.kind == "idefics3" else 1)


@pytest.mark.parametrize("kind", ["idefics3", "llava", "idefics", "phi3v"])
def test_chat_with_images_in_later_turns(pipelines, encoded, kind):
    model, plain = pipelines(kind).model, pipelines(kind).plain
    chat, reply = genloop.Chat(model, system="Be brief."), forcing(model.encode("ok"))

    def check():
        """The chat before its last reply is what its messages give afresh."""
        inputs = model.prepare(chat.messages[:-1])
        assert chat.sequence.tokens[:-2] == model.sequence(inputs).tokens
        assert_close(chat.sequence.logits(), plain.of(inputs, model.encode("ok"))[-1])

    def send(text, **images):
        result = chat.send(text, **images, max_tiles=2 if kind == "phi3v" else 3, **forcing(model.encode("ok")))
        check()
        return result.stats.prompt_tokens

    send("Hello")
    send("This?", images=[picture(10, 40, 10)])
    runs = encoded(model)
    assert send("More?") < 30
    assert not runs
    send("And these?", images=[picture(11, 40, 10), picture(12, 10, 40)])
    chat.undo()
    send("And these?", images=[picture(13, 40, 10), picture(12, 10, 40)])
    chat.messages[3]["content"] = [
        {"type": "image", "image": picture(14), "max_tiles": 2},
        {"type": "text", "text": "This?"},
    ]
    chat.regenerate(**reply)
    check()


def test_a_chat_remembers_an_image_as_it_was_sent(tiled):
    chat, frame = genloop.Chat(tiled.model), picture(0)
    chat.send("This?", images=[frame], max_tokens=2)
    frame[:] = picture(1)  # as a camera's buffer is reused
    chat.send("And now?", images=[frame], max_tokens=2)
    placed = tiled.plain.placed(tiled.model.prepare("", images=[picture(0), picture(1)]))
    positions = np.flatnonzero(np.array(chat.sequence.tokens) == IMAGE).tolist()
    want = tiled.plain.logits(chat.sequence.tokens, dict(zip(positions, placed.values(), strict=True)))
    assert_close(chat.sequence.logits(), want[-1])


@pytest.mark.parametrize("kept", [True, False])
def test_a_second_question_computes_only_what_follows_the_image(any_kind, kept):
    is_native = any_kind.kind != "idefics"  # its cross-attention runs on stock operators
    model = any_kind.model if is_native else genloop.load(any_kind.folder, device="cpu", prefix_reuse=True)
    first = ask(model, picture(40 + kept), text="One?")
    earlier = [model.sequence(first)]
    earlier[0].logits()
    del earlier[kept:]
    second, before = ask(model, picture(40 + kept), text="Two?"), parts_of(model).context.computed_tokens
    assert_close(model.sequence(second).logits(), any_kind.plain.of(second)[-1])
    differs = np.flatnonzero(first["input_ids"] != second["input_ids"])[0]
    assert parts_of(model).context.computed_tokens - before == second["input_ids"].size - differs


@pytest.mark.parametrize("kind", ["idefics3", "llava", "idefics", "phi3v"])
def test_a_chat_with_images_is_saved_as_json_and_a_sequence(pipelines, kind, tmp_path):
    model = pipelines(kind).model
    chat, reply = genloop.Chat(model), [token for letter in "Hello" for token in model.encode(letter)]
    for seed in range(2):
        chat.send("This?", images=[picture(seed)], max_tiles=2, **forcing(reply))
    chat.sequence.save(tmp_path / "chat")
    restored = genloop.Chat(model, messages=json.loads(json.dumps(chat.messages)))
    restored.sequence = model.restore(tmp_path / "chat")
    chat.send("More?", max_tokens=2)
    assert restored.send("More?", max_tokens=2).stats.prompt_tokens < 30 + 16  # a file has whole blocks of the cache
    assert restored.sequence.tokens == chat.sequence.tokens
    assert_close(restored.sequence.logits(), chat.sequence.logits())
    with pytest.raises(genloop.InputError, match="must be a file in base64"):
        model.prepare([{"role": "user", "content": [{"type": "image", "base64": "cat.png"}]}])
