"""Reads a yarn rope from config.json, since onnxruntime-genai's builder computes it otherwise than transformers."""

import dataclasses

from genloop.converter.config import Config
from genloop.converter.rope import read_rope, rope_settings, rope_type
from genloop.errors import ModelError
from genloop.loading.configs import ModelConfigs
from genloop.manifest import Manifest, Yarn


def with_stated_yarn(manifest: Manifest, configs: ModelConfigs) -> Manifest:
    if manifest.layout != "onnxruntime-genai" or not manifest.head_dim:
        return manifest
    try:
        settings = rope_settings(Config(configs.text, configs.folder))
        if rope_type(settings) != "yarn":
            return manifest
        rope = read_rope(settings, manifest.head_dim, manifest.context_length, partial=True)
    except ModelError:  # the export does not need config.json, so one that cannot be used counts as absent
        return manifest
    return dataclasses.replace(manifest, yarn=Yarn(tuple(map(float, rope.frequencies)), rope.amplitude))
