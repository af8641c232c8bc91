"""From messages and images to inputs."""

import json

import numpy as np
import pytest
from tokenizers import AddedToken

import genloop
from genloop import ContextLengthError, InputError
from tests.support.helpers import assert_close, copy_of, edit_json
from tests.support.tiny import BOS, TEMPLATE, byte_level_tokenizer, sentencepiece_tokenizer
from tests.support.vision import IMAGE, TOKENS, picture, write_pipeline

AROUND = "<fake_token_around_image>"


def shown(model, inputs):
    """The user's turn."""
    text = model.decode(inputs["input_ids"][0], special=True)
    return text.removeprefix("<|im_start|>user\n").rsplit("<|im_end|>\n<|im_start|>assistant", 1)[0]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def assert_same(got, want):
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name])


def changed(made, tmp_path, **files):
    folder = copy_of(made.folder, tmp_path)
    for name, values in files.items():
        edit_json(folder / f"{name}.json", lambda config, values=values: config.update(values))
    return genloop.load(folder, device="cpu")


def test_inputs_show_every_tensor(tiled):
    inputs = tiled.model.prepare("Hi", images=picture(0, 40, 10))
    assert [line.split("  ")[0] for line in repr(inputs).splitlines()[1:]] == list(inputs)
    assert "pixel_values          [1, 3, 3, 16, 16]  float32" in repr(inputs)
    run = "<image>" * 4
    tiles = f"{AROUND}<row_1_col_1>{run}{AROUND}<row_1_col_2>{run}\n"
    assert shown(tiled.model, inputs) == f"{tiles}\n{AROUND}<global-img>{run}{AROUND}Hi"


def test_the_sizes_of_smolvlm(tmp_path):
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    folder = write_pipeline(tmp_path, max_position_embeddings=1000)
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(sizes))
    edit_json(folder / "processor_config.json", lambda config: config.update(image_seq_len=64))
    model = genloop.load(folder, device="cpu")
    for size, options, tiles, tokens in [
        ((640, 480), {}, 13, 832),
        ((640, 480), {"max_tiles": 1}, 1, 64),
        ((1000, 1), {}, 5, 320),
    ]:
        inputs = model.prepare("?", images=[picture(0, *size)], **options)
        assert (inputs["pixel_values"].shape, (inputs["input_ids"] == IMAGE).sum()) == ((1, tiles, 3, 512, 512), tokens)


def test_options_make_a_small_input(pipelines):
    def tiles(size=(40, 30), **options):
        return pipelines().model.prepare("?", images=[picture(0, *size)], **options)["pixel_values"].shape[1]

    assert [tiles(resolution=side) for side in (1, 16, 17, 48, 64)] == [1, 1, 5, 10, 13]
    assert [tiles(resolution=64, max_tiles=most) for most in (1, 2, 4, 5, 9, 10, 12, 99)] == [1, 1, 1, 5, 5, 10, 10, 13]
    assert [tiles(size) for size in ((1, 1), (1, 9000), (9000, 1))] == [5, 3, 3]
    parts = user({"type": "image", "max_tiles": 1}, {"type": "image"})
    assert pipelines().model.prepare(parts, images=[picture()] * 2, resolution=48)["pixel_values"].shape[1] == 11

    def phi(size=(400, 300), **options):
        inputs = pipelines("phi3v").model.prepare("?", images=[picture(0, *size)], **options)
        return *inputs["image_sizes"][0], inputs["pixel_values"].shape[1], (inputs["input_ids"] == -1).sum()

    assert phi() == (672, 672, 5, 757)
    assert phi(max_tiles=2) == phi(resolution=300) == (336, 336, 2, 313)
    assert phi(max_tiles=13) == (1008, 1344, 13, 1921)
    assert (phi((1, 9000)), phi((9000, 1))) == ((1344, 336, 5, 781), (336, 1344, 5, 745))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("idefics3", {"max_tile": 1}, "Did you mean 'max_tiles'"),
        ("idefics3", {"max_tiles": 0}, "at least 1"),
        ("idefics3", {"resolution": 1.5}, "must be an integer"),
        ("idefics3", {"resolution": 10**9}, "at most 4096"),
        ("llava", {"resolution": 8}, "one tile of 16 x 16"),
        ("phi3v", {"max_tiles": 1}, "at least 2"),
    ],
)
def test_bad_options(pipelines, kind, options, message):
    with pytest.raises(InputError, match=message):
        pipelines(kind).model.prepare("?", images=[picture()], **options)


def test_too_many_images_are_refused_before_all_are_cut(tiled):
    with pytest.raises(ContextLengthError, match="first 36 image.* 720 tokens, past the context length of 700"):
        tiled.model.prepare("?", images=[picture()] * 36 + [b"never decoded"])


def test_the_ways_to_give_images(tiled):
    one, two, prepare = picture(0), picture(1), tiled.model.prepare
    want = prepare(
        user({"type": "image", "image": one}, {"type": "image", "image": two}, {"type": "text", "text": "?"})
    )
    bare = user({"type": "image"}, "?")
    assert_same(prepare("?", images=[one, two]), want)
    assert_same(prepare("?", images=np.stack([one, two])), want)
    assert_same(prepare(bare, images=iter([one, two])), want)
    assert_same(prepare(user({"type": "image", "image": one}, "?"), images=two), want)
    assert bare == user({"type": "image"}, "?")
    turns = [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]
    assert shown(tiled.model, prepare(turns, images=[one])).split(AROUND)[0].endswith("b<|im_end|>\n<|im_start|>user\n")


@pytest.mark.parametrize(
    ("messages", "images", "message"),
    [
        (user({"type": "image"}, {"type": "image"}), [picture()], "2 image part.* has 1"),
        ([{"role": "system", "content": "S"}], [picture()], "no user message"),
        (user({"type": "image_url", "image_url": {"url": "a.png"}}), None, "A part of a message is"),
        (user({"image": picture(), "text": "?"}), None, "both text and an image"),
        (user({"type": "image", "image": picture(), "text": "?"}), None, "both text and an image"),
        (user({"type": "image", "url": "https://example.invalid/a.png"}), None, "none is fetched"),
        ([{"role": "user", "content": "?", "images": ["a.png"]}], None, "A message has no 'images'"),
        ([{"role": "user", "content": 3}], None, "content must be"),
        ("?", [picture(), b"junk"], "Image 2 is damaged"),
        ("?", {"a.png", "b.png"}, "must be in order"),
        ([], None, "no messages"),
    ],
)
def test_bad_messages(tiled, messages, images, message):
    with pytest.raises(InputError, match=message):
        tiled.model.prepare(messages, images=images)


def test_a_text_model_takes_no_images(model):
    for messages, images in (("?", [picture()]), (user({"type": "image", "image": picture()}), None)):
        with pytest.raises(InputError, match="image"):
            model.prepare(messages, images=images)


TYPED = "a <image> <|image_1|> <|image|> <fake_token_around_image><global-img> b"


def test_typed_text_is_never_an_image(any_kind):
    model = any_kind.model
    split_in_two = user(TYPED[:5], TYPED[5:])
    for messages, images in ((TYPED, []), (TYPED, [picture()]), (split_in_two, [picture()])):
        ids, bare = (model.prepare(each, images=images)["input_ids"][0] for each in (messages, ""))
        assert ids[(ids < 0) | (ids >= IMAGE)].tolist() == bare[(bare < 0) | (bare >= IMAGE)].tolist()
        assert TYPED in model.decode(ids[ids >= 0])


def test_an_image_token_that_is_no_control_token(tmp_path):
    (tokenizer := byte_level_tokenizer()).add_tokens([AddedToken("<image>", normalized=False)])
    model = genloop.load(write_pipeline(tmp_path, "llava", tokenizer=tokenizer), device="cpu")
    inputs = model.prepare("Is <image> a tag?", images=[picture()])
    assert (inputs["input_ids"] == IMAGE).sum() == 4
    assert shown(model, inputs) == "<image>" * 4 + "Is <image> a tag?"


def test_templates_that_take_only_text_or_drop_images(pipelines, tmp_path):
    model = changed(pipelines("llava"), tmp_path, tokenizer_config={"chat_template": TEMPLATE})
    assert shown(model, model.prepare("Hi", images=[picture()])) == "<image>" * 4 + "\nHi"
    last_only = "{% for part in messages[-1].content %}{{ part.text or '<image>' }}{% endfor %}"
    model = changed(pipelines("llava"), tmp_path / "other", tokenizer_config={"chat_template": last_only})
    with pytest.raises(InputError, match="hold 1 image.* template shows 0"):
        model.prepare([*user({"type": "image"}), *user("?")], images=[picture()])


def test_the_processors_template_comes_before_the_tokenizers(pipelines, tmp_path):
    folder = copy_of(pipelines("llava").folder, tmp_path)
    template = "{% for part in messages[0].content %}[{{ part.text or '<image>' }}]{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    model = genloop.load(folder, device="cpu")
    assert shown(model, model.prepare("Hi", images=[picture()])) == "[" + "<image>" * 4 + "][Hi]"


def test_phi_starts_the_text_after_each_image_anew(tmp_path):
    (tokenizer := sentencepiece_tokenizer(legacy=True)).add_special_tokens(TOKENS[:2])
    model = genloop.load(write_pipeline(tmp_path, "phi3v", tokenizer=tokenizer), device="cpu")
    before, between, after = (
        tokenizer.encode(text).ids for text in ("user\n", "\n", "\nHello<|im_end|>\n<|im_start|>assistant\n")
    )
    assert before[0] == between[0] == after[0] == BOS
    inputs = model.prepare("Hello", images=[picture(0), picture(1)], max_tiles=2)
    assert inputs["input_ids"][0].tolist() == before + [-1] * 313 + between + [-2] * 313 + after


def test_the_mask_of_idefics(pipelines):
    model = pipelines("idefics").model
    inputs = model.prepare(user({"type": "image"}, {"type": "image"}, "a", {"type": "image"}), images=[picture()] * 3)
    assert shown(model, inputs) == f"{AROUND}<image>{AROUND}<image>{AROUND}a{AROUND}<image>{AROUND}"
    seen = (inputs["image_attention_mask"][0] @ [1, 2, 3]).tolist()
    assert seen[6:15] == [1, 1, 2, 2, 2, 2, 3, 3, 3]


def test_settings_come_from_genais_operations_and_the_graph(pipelines):
    inputs = pipelines("mobius").model.prepare("?", images=[np.zeros((3000, 1, 3), np.uint8)])
    assert_close(inputs["pixel_values"], np.broadcast_to(np.reshape([-0.8, -1, -1.2], (3, 1, 1)), (1, 3, 16, 16)))
    assert (inputs["input_ids"] == IMAGE).sum() == 4


def test_the_middle_of_a_very_long_strip(pipelines):
    strip = np.zeros((2, 300_000, 3), np.uint8)
    strip[:, 149_990:150_010] = 255
    pixels, white = (pipelines("llava").model.prepare("?", images=[each]) for each in (strip, strip[:, [150_000] * 2]))
    assert_same(pixels, white)
