import pytest

import genloop
from genloop.manifest import Manifest
from genloop.speech.whisper.source import Window


@pytest.mark.parametrize("key", ["num_mel_bins", "max_source_positions"])
def test_an_absurd_size_is_refused_before_anything_is_allocated(tmp_path, key):
    configs = {"config.json": {key: 2**63}, "preprocessor_config.json": {}}
    with pytest.raises(genloop.ModelError, match=f"{2**63}.*limits"):
        Window.of(Manifest(tmp_path, "any", tmp_path / "model.onnx", family="whisper", media_configs=configs))
