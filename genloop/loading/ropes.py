"""Reads the ropes whose tables onnxruntime-genai's builder computes otherwise than transformers does."""

import dataclasses

from genloop.converter.config import Config
from genloop.converter.rope import read_rope, rope_settings, rope_type
from genloop.errors import ModelError
from genloop.loading.configs import ModelConfigs
from genloop.manifest import Manifest, StatedRope

_LOCAL_THETA = 10000  # transformers' default for Gemma 3, which all published sizes keep


def with_stated_ropes(manifest: Manifest, configs: ModelConfigs) -> Manifest:
    if manifest.layout != "onnxruntime-genai" or not manifest.head_dim:
        return manifest
    config = Config(configs.text, configs.folder)
    try:
        if manifest.family.startswith("gemma3"):
            suffix, settings = "_local", _local_settings(config)
        elif rope_type(rope_settings(config)) == "yarn":
            suffix, settings = "", rope_settings(config)
        else:
            return manifest
        rope = read_rope(settings, manifest.head_dim, manifest.context_length, partial=True)
    except ModelError:  # the export does not need config.json, so one that cannot be used counts as absent
        return manifest
    stated = StatedRope(suffix, tuple(map(float, rope.frequencies)), rope.amplitude)
    return dataclasses.replace(manifest, stated_rope=stated)


def _local_settings(config: Config) -> Config:
    theta = config.number("rope_local_base_freq", _LOCAL_THETA)
    return config.section("rope_parameters").section("sliding_attention").with_defaults({"rope_theta": theta})
