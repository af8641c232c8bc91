"""A recognizer has no decoder to vouch for a device, so its encoder is compared with the CPU's."""

import numpy as np
import pytest

import genloop
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage
from tests.support.helpers import assert_close
from tests.support.parakeet import BLANK, melody, random_weights, tuned_weights, write_parakeet

TUNE = [token % BLANK for token in range(12)]


@pytest.fixture
def ctc(tmp_path):
    return write_parakeet(tmp_path, "sherpa-onnx", tuned_weights("ctc"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sound_encoder_stays_on_the_device_and_is_checked_once(emulated, tmp_path, monkeypatch, precision):
    folder = write_parakeet(tmp_path, "sherpa-onnx", tuned_weights("ctc"), precision)
    assert genloop.load(folder, device="cuda").device.startswith("cuda")
    devices, run = [], Stage.run
    monkeypatch.setattr(Stage, "run", lambda self, feeds: devices.append(self.device.kind) or run(self, feeds))
    assert list(genloop.load(folder, device="cuda").transcribe(melody(TUNE), 16000).tokens) == TUNE
    assert set(devices) == {"cuda"}


@pytest.mark.parametrize("fault", [lambda frames: frames[..., ::-1], lambda frames: frames * np.nan])
def test_an_encoder_that_is_wrong_on_long_audio_moves_to_the_cpu(emulated, ctc, monkeypatch, fault):
    def faulty(self, feeds, run=Stage.run):
        ((name, frames),) = run(self, feeds).items()
        return {name: frames if self.device.is_cpu or frames.shape[1] < 32 else fault(frames)}

    monkeypatch.setattr(Stage, "run", faulty)
    for _ in ("checked", "remembered"):
        with pytest.warns(UserWarning, match="computes the encoder wrongly"):
            model = genloop.load(ctc, device="cuda")
        assert (model.device, list(model.transcribe(melody(TUNE), 16000).tokens)) == ("cpu", TUNE)


def test_an_encoder_that_the_cpu_cannot_run_is_said_to_be_unchecked(emulated, ctc, monkeypatch):
    def picky(self, open_session=Stage._open):
        if type(self.device) is Device:
            raise genloop.ModelError("No such operator.")
        return open_session(self)

    monkeypatch.setattr(Stage, "_open", picky)
    with pytest.warns(UserWarning, match="cannot be checked.*No such operator"):
        assert list(genloop.load(ctc, device="cuda").transcribe(melody(TUNE), 16000).tokens) == TUNE


@pytest.mark.webgpu
@pytest.mark.filterwarnings("ignore:.*computes the encoder wrongly")
@pytest.mark.parametrize("attends", [False, True])
def test_webgpu_hears_what_the_cpu_does(tmp_path, attends):
    """Mesa's lavapipe gets the attention wrong from 32 frames on."""
    folder = write_parakeet(tmp_path, "sherpa-onnx", random_weights("ctc"), attends=attends)
    cpu, webgpu = (genloop.load(folder, device=device) for device in ("cpu", "webgpu"))
    assert_close(*(model._encoder.encode(melody(TUNE)) for model in (webgpu, cpu)))
    assert attends or webgpu.device == "webgpu"
