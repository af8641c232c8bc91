"""Image features stay on an accelerator."""

import numpy as np
import pytest

import genloop
from genloop.sequence import state_of
from tests.support.helpers import assert_close
from tests.support.vision import PlainVision, picture, write_pipeline


@pytest.fixture(params=["emulated", pytest.param("webgpu", marks=pytest.mark.webgpu)])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return {"emulated": "cuda"}.get(request.param, request.param)


@pytest.mark.parametrize("family", ["idefics3", "idefics"])
def test_two_images_then_a_rewind_into_one(device, family, tmp_path):
    folder = write_pipeline(tmp_path, family)
    model, plain = genloop.load(folder, device=device), PlainVision(folder)
    inputs = model.prepare("What?", images=[picture(0), picture(1)])
    seq, placed = model.sequence(inputs), plain.placed(inputs)
    assert [isinstance(span.features, np.ndarray) for span in state_of(seq).conditioning.images] == [False, False]
    assert seq.generate(4).tokens == plain.greedy(inputs, 4)
    for length in (len(seq), max(placed)):
        seq.rewind(to=length)
        assert_close(seq.logits(), plain.logits(seq.tokens, placed)[-1])


@pytest.mark.filterwarnings("ignore:The vision stage failed its self-check")
def test_features_are_checked_there_too(device, tmp_path):
    model = genloop.load(write_pipeline(tmp_path, gain=0), device=device)
    with pytest.raises(genloop.NumericsError, match="vision stage gave all-zero"):
        model.sequence(model.prepare("What?", images=[picture()]))
