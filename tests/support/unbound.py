"""Runs the graphs of a converted folder with plain `session.run`, apart from all of genloop's loading."""

import functools
import json

import numpy as np
import onnxruntime as ort


@functools.lru_cache(8)
def _session(path, stamp):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_stage(folder, role, **known):
    """Its outputs by name. Pasts are empty."""
    section = json.loads((folder / "genai_config.json").read_text())["model"][role]
    session = _session(path := folder / section["filename"], path.stat().st_mtime_ns)
    feeds = {
        arg.name: known[arg.name] if arg.name in known else np.zeros((1, arg.shape[1], 0, arg.shape[3]), np.float32)
        for arg in session.get_inputs()
    }
    return dict(zip([arg.name for arg in session.get_outputs()], session.run(None, feeds), strict=True))


def unbound_logits(folder, input_ids, pixel_values=None, input_features=None):
    """[tokens, vocab]"""
    ids = np.array([input_ids], np.int64)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    if input_features is not None:
        feeds |= run_stage(folder, "encoder", input_features=input_features)
    if pixel_values is not None:
        image = json.loads((folder / "genai_config.json").read_text())["model"]["image_token_id"]
        features = run_stage(folder, "vision", pixel_values=pixel_values)["image_features"]
        feeds |= run_stage(folder, "embedding", input_ids=ids)
        feeds["inputs_embeds"][ids == image] = features.reshape(-1, features.shape[-1])
    return run_stage(folder, "decoder", **feeds)["logits"][0]


def random_inputs(folder, count=40, tiles=2):
    """For `unbound_logits`: `count` tokens, and as many more as the tiles of a picture need."""
    rng, config = np.random.default_rng(1), json.loads((folder / "config.json").read_text())
    inputs = {"input_ids": rng.integers(3, 256, count)}
    if "vision_config" in config and config["model_type"] != "gemma3":  # whose text model alone is converted
        size, patch = config["vision_config"]["image_size"], config["vision_config"]["patch_size"]
        rows = (size // patch // config.get("scale_factor", 1)) ** 2
        rows += config["vision_config"]["model_type"] == "clip_vision_model"
        rows -= config.get("vision_feature_select_strategy") == "default"
        image = config.get("image_token_id") or config["image_token_index"]
        inputs["input_ids"] = np.insert(inputs["input_ids"], 5, [image] * (tiles * rows))
        inputs["pixel_values"] = rng.uniform(-1, 1, (tiles, 3, size, size)).astype(np.float32)
    if "num_mel_bins" in config:
        shape = (1, config["num_mel_bins"], 2 * config["max_source_positions"])
        inputs["input_features"] = rng.uniform(-1, 1, shape).astype(np.float32)
    return inputs
