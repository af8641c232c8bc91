import numpy as np
import pytest

import genloop
from genloop.model import parts_of
from tests.support.helpers import some_tokens
from tests.support.tiny import write_checkpoint

PROMPT = some_tokens(200)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), head_dim=64)


def test_it_takes_about_half_the_memory(source):
    usual, small = (genloop.load(source, precision="int8", kv_cache=kind) for kind in ("auto", "int8"))
    assert parts_of(small).context.cache.bytes_per_token / parts_of(usual).context.cache.bytes_per_token < 0.55


def test_a_saved_cache_serves_only_its_own_format(source, tmp_path):
    models = {kind: genloop.load(source, precision="int8", kv_cache=kind) for kind in ("auto", "int8")}
    wanted = {kind: model.sequence(PROMPT).logits() for kind, model in models.items()}
    for saved_by, saver in models.items():
        saver.sequence(PROMPT).save(tmp_path / saved_by)
        for kind in models:
            model = genloop.load(source, precision="int8", kv_cache=kind)
            np.testing.assert_array_equal(model.restore(tmp_path / saved_by).logits(), wanted[kind])
            assert model.stats.tokens_computed == (8 if kind == saved_by else 200)


def test_it_is_refused_where_it_cannot_be_had(world, folder):
    with pytest.raises(genloop.DeviceError, match="kv_cache='int8' needs the native kernels .* kernels='stock'"):
        genloop.load(folder, kernels="stock", kv_cache="int8")
    with pytest.raises(genloop.DeviceError, match="does not cover all of this model"):
        genloop.load(world("concat").path, kv_cache="int8")
    with pytest.raises(genloop.InputError, match="kv_cache"):
        genloop.load(folder, kv_cache="int4")
