"""What passes between the stages: types, strides, counts, masks, and features that cannot be right."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import genloop
from genloop import InputError, ModelError, NumericsError
from genloop.model import parts_of
from genloop.vision.encoder import LruCache
from genloop.vision.families.idefics3 import Idefics3
from tests.support.helpers import assert_close, copy_of, edit_json
from tests.support.vision import IMAGE, PHI_IMAGE, ROLES, TYPES, picture, write_pipeline

ROUNDING = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.4}  # of logits that spread over about 15


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return {name: write_pipeline(tmp_path_factory.mktemp(name), precisions=[name] * 3) for name in TYPES}


@pytest.mark.parametrize("precisions", list(itertools.product(TYPES, repeat=3)), ids="-".join)
def test_every_pairing_of_types(tiled, graphs, tmp_path, precisions):
    folder = copy_of(graphs[precisions[2]], tmp_path)
    for role, precision in zip(ROLES[:2], precisions, strict=False):
        (folder / f"{role}.onnx").write_bytes((graphs[precision] / f"{role}.onnx").read_bytes())
    model = genloop.load(folder, device="cpu", kernels="stock")
    if precisions[0] == "fp16":
        assert model.stages["vision"].inputs["pixel_values"].dtype == np.float16
    inputs, other = (model.prepare("What?", images=[picture(seed)]) for seed in (0, 1))
    seq, want, tolerance = model.sequence(inputs), tiled.plain.of(inputs, [9]), max(map(ROUNDING.get, precisions))
    rows = [*seq.logits(last=len(seq))]
    seq.append(9)
    np.testing.assert_allclose([*rows, seq.logits()], want, rtol=0, atol=tolerance)
    assert np.abs(tiled.plain.of(other, [9]) - want).max() > 10 * tolerance


def test_a_name_in_the_config_that_is_no_string(tmp_path):
    tower = {"image_size": 16, "patch_size": 8, "model_type": 64}
    edit_json(write_pipeline(tmp_path, "llava") / "config.json", lambda config: config.update(vision_config=tower))
    (tmp_path / "processor_config.json").unlink()
    with pytest.raises(genloop.ModelError, match="model_type must be a string, not 64"):
        genloop.load(tmp_path, device="cpu").prepare("What?", images=[picture()])


def views(array):
    yield np.moveaxis(np.moveaxis(array, -3, -1).copy(), -1, -3) if array.ndim > 3 else np.asfortranarray(array)
    yield np.flip(np.flip(array).copy())
    yield np.repeat(array, 2, 0)[::2]
    yield np.lib.stride_tricks.as_strided(array, strides=np.where(np.equal(array.shape, 1), 12345, array.strides))
    yield array.astype(array.dtype.newbyteorder())
    yield array.astype(np.float64 if array.dtype.kind == "f" else np.int32)


@pytest.mark.parametrize("kind", ["idefics3", "idefics", "phi3v"])
def test_any_strides_give_the_contiguous_result(pipelines, kind):
    made = pipelines(kind)
    inputs = made.model.prepare("What?", images=[picture()], max_tiles=5 if kind == "idefics3" else 2)
    want = made.plain.of(inputs)[-1]
    for arrays in zip(*map(views, inputs.values()), strict=True):
        parts_of(made.model).vision._encoder._features._values.clear()
        assert_close(made.model.sequence(dict(zip(inputs, arrays, strict=True))).logits(), want)


def test_pixels_as_lists_and_in_16_bits(tiled):
    inputs = tiled.model.prepare("What?", images=[picture()])
    listed = {name: array.tolist() for name, array in inputs.items()}
    assert_close(tiled.model.sequence(listed).logits(), tiled.plain.of(inputs)[-1])
    for dtype in (np.float16, ml_dtypes.bfloat16):
        narrow = inputs | {"pixel_values": inputs["pixel_values"].astype(dtype)}
        assert_close(tiled.model.sequence(narrow).logits(), tiled.plain.of(narrow)[-1])


def test_an_image_is_encoded_once_and_an_edited_one_anew(tiled, encoded, monkeypatch, tmp_path):
    model, cuts, cut = tiled.model, [], Idefics3.preprocess
    monkeypatch.setattr(Idefics3, "preprocess", lambda *args: cuts.append(args) or cut(*args))
    Image.fromarray(picture(20)).save(path := tmp_path / "a.png")
    runs, first = encoded(model), model.prepare("Who?", images=[path])
    seq, want = model.sequence(first), tiled.plain.of(first)[-1]
    assert [run.shape for run in runs] == [(1, 3, 16, 16)] * 5
    first["pixel_values"][0, 4] *= -1
    assert_close(seq.logits(), want)
    assert_close(model.sequence(model.prepare("Who?", images=[path.read_bytes()])).logits(), want)
    assert (len(runs), len(cuts)) == (5, 1)
    assert_close(model.sequence(first).logits(), tiled.plain.of(first)[-1])
    Image.fromarray(picture(21)).save(path)
    assert_close(*(model.sequence(model.prepare("Who?", images=[each])).logits() for each in (path, picture(21))))


def test_the_caches_are_bounded():
    recent, made = LruCache(10, len), []
    for key in ["aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb", "x" * 20, "x" * 20, "bbbb"]:
        assert recent.get(key, lambda key=key: made.append(key[0]) or key) == key
    assert "".join(made) == "abcbxb"


def test_an_interrupted_encoder_changes_nothing(tiled, monkeypatch):
    model, inputs = tiled.model, tiled.model.prepare("Who?", images=[picture(30)])
    seq, stage, tiles = model.sequence(), model.stages["vision"], iter(range(2))

    def interrupted(feeds, run=stage.run):
        if next(tiles, None) is None:
            raise KeyboardInterrupt
        return run(feeds)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stage, "run", interrupted)
        seq.append(inputs)
    seq.append(inputs)
    assert_close(seq.logits(), tiled.plain.of(inputs)[-1])


def refused(model, inputs, error, message):
    seq = model.sequence([5, 6])
    with pytest.raises(error, match=message):
        seq.append(inputs)
    assert seq.tokens == (5, 6)


@pytest.mark.parametrize(("gain", "fault"), [(0, "all-zero"), (np.nan, "NaN"), (2.5e5, "infinite")])
def test_features_that_cannot_be_right(tmp_path, gain, fault):
    folder = write_pipeline(tmp_path, precisions=("fp16", "fp32", "fp32"), gain=gain)
    model = genloop.load(folder, device="cpu", kernels="stock")
    refused(model, model.prepare("?", images=[picture()]), NumericsError, f"vision stage gave {fault} features")


def test_pixels_that_cannot_be_right(graphs):
    model = genloop.load(graphs["fp16"], device="cpu", kernels="stock")
    inputs = model.prepare("?", images=[picture()])
    pixels = inputs["pixel_values"]
    for wrong, error, message in [
        (pixels * 1e6, NumericsError, "vision.* 'pixel_values' is float16, and these values overflow"),
        (pixels * np.nan, InputError, "NaN or infinite"),
        (pixels.astype(np.float64) * 1e300, InputError, "NaN or infinite"),
        ((pixels * 99 + 99).astype(np.uint8), InputError, "must be normalized floats"),
        (np.moveaxis(pixels, 2, -1), InputError, r"end in \[3, height, width\]"),
        (np.concatenate([pixels, pixels]), InputError, "a batch of 2 prompts"),
        (pixels[..., :8, :8], InputError, r"'pixel_values' is float16 \[tiles, 3, 16, 16\]"),
        ([[1.0], [1.0, 2.0]], InputError, "rectangular"),
    ]:
        refused(model, {"input_ids": inputs["input_ids"], "pixel_values": wrong}, error, message)
    refused(model, {"pixel_values": pixels}, InputError, "no 'input_ids'")
    refused(model, inputs | {"input_ids": np.tile(inputs["input_ids"], (2, 1))}, InputError, "one row")
    refused(model, inputs | {"pixel_value": pixels}, InputError, "no input 'pixel_value'")


@pytest.mark.parametrize(("kind", "count"), [("idefics3", 20), ("llava", 4), ("idefics", 1), ("phi3v", 757)])
def test_tokens_and_features_differ_in_number(pipelines, encoded, kind, count):
    model = pipelines(kind).model
    inputs = model.prepare("?", images=[picture(40)])
    runs, ids = encoded(model), inputs["input_ids"].copy()
    refused(model, {"input_ids": ids}, InputError, f"hold {count} image tokens, but there are 0 image features")
    ids[0, np.flatnonzero((ids == IMAGE) | (ids < 0))[0]] = 5
    inputs.pop("image_attention_mask", None)
    refused(
        model, inputs | {"input_ids": ids}, InputError, f"hold {count - 1} image tokens, but there are {count} image"
    )
    assert not runs


def test_a_config_that_miscounts_the_features(tiled, tmp_path):
    folder = copy_of(tiled.folder, tmp_path)
    edit_json(folder / "processor_config.json", lambda config: config.update(image_seq_len=3))
    model = genloop.load(folder, device="cpu")
    refused(model, model.prepare("?", images=[picture()]), InputError, "15 image tokens, but there are 20 image")


def test_padding_tiles_are_dropped(tiled):
    inputs = tiled.model.prepare("?", images=[picture(0), picture(1, 40, 10)])
    padded = {name: np.concatenate([array, 0 * array[:, :2]], 1) for name, array in inputs.items()}
    padded |= {"input_ids": inputs["input_ids"], "attention_mask": np.ones_like(inputs["input_ids"])}
    assert_close(tiled.model.sequence(padded).logits(), tiled.plain.of(inputs)[-1])


def test_a_pixel_mask_is_honoured_or_refused(pipelines, tiled):
    masking = pipelines("transformers.js")
    inputs = masking.model.prepare("?", images=[picture()])
    whole = masking.model.sequence(inputs).logits()
    inputs["pixel_attention_mask"][0, 4, 8:] = 0
    assert_close(masking.model.sequence(inputs).logits(), masking.plain.of(inputs)[-1])
    assert np.abs(masking.plain.of(inputs)[-1] - whole).max() > 0.01
    refused(tiled.model, inputs, InputError, "pixel_attention_mask has zeros, but this vision stage takes no mask")
    inputs["pixel_attention_mask"] = inputs["pixel_attention_mask"][:, :2]
    refused(masking.model, inputs, InputError, r"is \[1, 2, 16, 16\], but pixel_values needs \[1, 5, 16, 16\]")


def test_an_edited_image_attention_mask_goes_on_at_each_step(pipelines):
    model, plain = pipelines("idefics").model, pipelines("idefics").plain
    inputs = model.prepare("?", images=[picture(0), picture(1)])
    mask = inputs["image_attention_mask"] = np.maximum.accumulate(inputs["image_attention_mask"], 1)  # sees both
    seq = model.sequence(inputs)
    seq.generate(max_tokens=3, min_tokens=3)
    longer = np.concatenate([mask, mask[:, [-1] * 3]], 1)
    assert_close(seq.logits(), plain.logits(seq.tokens, plain.placed(inputs), longer)[-1])
    blank = {"pixel_values": np.zeros((1, 1, 3, 16, 16), np.float32), "image_attention_mask": np.zeros((1, 2, 1), bool)}
    assert_close(model.sequence({"input_ids": [[5, 6]], **blank}).logits(), plain.logits([5, 6])[-1])


def test_negative_ids_say_which_image_goes_where(pipelines):
    model, plain = pipelines("phi3v").model, pipelines("phi3v").plain
    inputs = model.prepare("?", images=[picture(0), picture(1)], max_tiles=2)
    ids = inputs["input_ids"]
    swapped = inputs | {"input_ids": np.where(ids < 0, -3 - ids, ids)}
    seq = model.sequence(swapped)
    assert seq.tokens == tuple(np.where(ids < 0, PHI_IMAGE, ids)[0])
    assert_close(seq.logits(), plain.of(swapped)[-1])
    refused(
        model, inputs | {"input_ids": np.where(ids < 0, -1, ids)}, InputError, "626 image tokens, but there are 313"
    )
    for sizes in ([[336, 336]], [[336, 336], [672, 672]], [[336, 336], [300, 336]], [[336, 336], [0, 336]]):
        refused(model, inputs | {"image_sizes": sizes}, InputError, "image_sizes is")
    del inputs["image_sizes"]
    refused(model, inputs, InputError, "needs pixel_values .* and image_sizes")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("genai_config", lambda config: config["model"].update(type="qwen2_5_vl"), "model type 'qwen2_5_vl'"),
        ("genai_config", lambda config: config["model"].update(type="phi3v"), "takes no image_sizes"),
        ("genai_config", lambda config: config["model"]["vision"].update(filename="embedding.onnx"), "takes input_ids"),
        ("preprocessor_config", lambda config: config.update(image_std=[1, 0, 1]), "image_std must be"),
        ("preprocessor_config", lambda config: config.update(resample="best"), "resample must be"),
        ("preprocessor_config", lambda config: config.update(size={"longest_edge": "big"}), "longest_edge must be"),
    ],
)
def test_folders_that_cannot_work(tiled, tmp_path, name, change, message):
    edit_json((folder := copy_of(tiled.folder, tmp_path)) / f"{name}.json", change)
    with pytest.raises(ModelError, match=message):
        genloop.load(folder, device="cpu").prepare("?", images=[picture()])
