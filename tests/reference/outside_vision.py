"""Runs in the reference environment: `outside_vision.py TASK FOLDER [ARGUMENT...]` fills FOLDER.

A case is an .npz file with what transformers' processor returned, and perhaps `logits` or `greedy`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."


def turn(role, *parts):
    """None stands for an image."""
    return {"role": role, "content": [{"type": "text", "text": p} if p else {"type": "image"} for p in parts]}


def processed(processor, messages, paths, **options):
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text], images=[[Image.open(path) for path in paths]], return_tensors="pt", **options)


def save(path, inputs, **results):
    np.savez_compressed(path, **{name: np.asarray(value) for name, value in (dict(inputs) | results).items()})


def smolvlm(folder, pictures):
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    options = {"whole": {}, "unsplit": {"do_image_splitting": False}, "small": {"size": {"longest_edge": 700}}}
    for path in sorted(Path(pictures).iterdir()):
        for name, chosen in options.items():
            inputs, results = processed(processor, [turn("user", None, QUESTION)], [path], **chosen), {}
            if name == "unsplit" or (name, path.stem) == ("small", "rocket"):
                found = model.generate(
                    **inputs, max_new_tokens=24, do_sample=False, return_dict_in_generate=True, output_logits=True
                )
                results = {"greedy": found.sequences[0, inputs["input_ids"].shape[1] :], "logits": found.logits[0][0]}
            save(folder / f"{path.stem}-{name}", inputs, **results)


def tiny(folder):
    """For the checkpoints and pictures that are in the folder, and an Idefics that is exported to it."""
    paths = sorted(folder.glob("*.png"))
    messages = [turn("user", None, "One?"), turn("assistant", "Yes."), turn("user", "And ", None, None, "these?")]
    for checkpoint in sorted(path.parent for path in folder.glob("*/model.safetensors")):
        processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
        inputs = processed(processor, messages, paths[:3])
        save(checkpoint, inputs, logits=model(**inputs).logits[0])
        for path in paths:
            save(folder / f"{checkpoint.name}-{path.stem}", processed(processor, [turn("user", None, "?")], [path]))
    idefics(folder, paths)
    tiles = torch.from_numpy(np.load(folder / "hd.npy")[None])
    np.save(folder / "overview.npy", torch.nn.functional.interpolate(tiles, size=(336, 336), mode="bicubic")[0])


class IdeficsEncoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.model

    def forward(self, pixel_values):
        return self.model.perceiver_resampler(self.model.vision_model(pixel_values).last_hidden_state)


class IdeficsDecoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, position_ids, image_features, image_attention_mask, *pasts):
        cache = transformers.DynamicCache()
        for layer in range(len(pasts) // 2):
            cache.update(pasts[2 * layer], pasts[2 * layer + 1], layer)
        later = torch.arange(pasts[0].shape[2] + input_ids.shape[1]) > position_ids[:, None, :, None]
        logits = self.model(
            input_ids,
            attention_mask=later * torch.finfo(torch.float32).min,
            position_ids=position_ids,
            cache=cache,
            perceiver_embeddings=image_features[0],
            image_attention_mask=image_attention_mask,
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def tiny_idefics(added):
    torch.manual_seed(0)
    config = transformers.IdeficsConfig(
        vocab_size=added.start,
        additional_vocab_size=len(added),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=700,
        initializer_range=0.2,
        alpha_initializer="ones",
        use_resampler=True,
        qk_layer_norms=False,
        tie_word_embeddings=False,
        eos_token_id=0,
        vision_config={"embed_dim": 32, "image_size": 32, "patch_size": 8, "intermediate_size": 48}
        | {"num_hidden_layers": 1, "num_attention_heads": 2},
        perceiver_config={"resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 2}
        | {"resampler_head_dim": 16},
    )
    config._attn_implementation = "eager"
    return transformers.IdeficsForVisionText2Text(config).eval()


def export_idefics(model, folder):
    """The layout of docs/vision.md."""
    model.config.save_pretrained(folder)
    (folder / "onnx").mkdir()

    def export(module, name, inputs, outputs):
        """`inputs` has an example and the dynamic axes for each name."""
        axes = {name: axes for name, (_, axes) in inputs.items()} | outputs
        examples, names = tuple(example for example, _ in inputs.values()), (list(inputs), list(outputs))
        options = {"input_names": names[0], "output_names": names[1], "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(module.eval(), examples, folder / "onnx" / f"{name}.onnx", dynamo=False, **options)

    pixels = {"pixel_values": (torch.zeros(2, 3, 32, 32), {0: "images"})}
    export(IdeficsEncoder(model), "vision_encoder", pixels, {"image_features": {0: "images"}})
    layers = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    inputs = {
        "input_ids": (torch.ones(1, 5, dtype=torch.long), {1: "tokens"}),
        "position_ids": (torch.arange(7, 12)[None], {1: "tokens"}),
        "image_features": (torch.zeros(1, 2, 3, 32), {1: "images"}),
        "image_attention_mask": (torch.ones(1, 5, 2, dtype=torch.bool), {1: "tokens", 2: "images"}),
    } | {f"past_key_values.{name}": (torch.zeros(1, 4, 7, 16), {2: "past"}) for name in layers}
    outputs = {"logits": {1: "tokens"}} | {f"present.{name}": {2: "total"} for name in layers}
    export(IdeficsDecoder(model), "decoder_model", inputs, outputs)


def idefics(folder, paths):
    source = folder / "idefics"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    model = tiny_idefics(range(tokenizer.convert_tokens_to_ids("<image>"), len(tokenizer)))
    images = transformers.IdeficsImageProcessorPil(image_size=32)
    images.save_pretrained(source)
    processor, (one, two, three) = transformers.IdeficsProcessor(images, tokenizer), map(Image.open, paths[:3])
    prompts = {
        "three": ["User:", one, "One? " * 70 + "\nUser:", two, three, "These?\nAssistant:"],
        "other": ["User:", one, "One? " * 70 + "\nUser:", three, "That?\nAssistant:"],
        "none": ["User:Hello\nAssistant:"],
    }
    for name, prompt in prompts.items():
        inputs = processor(text=[prompt], return_tensors="pt")
        greedy = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        save(folder / f"idefics-{name}", inputs, logits=model(**inputs).logits[0], greedy=greedy)
    export_idefics(model, source)


def appended(folder):
    """genloop itself, given the processors' own objects. Prints each case's largest difference from transformers."""
    import genloop

    paths, differences = sorted(folder.glob("*.png")), {}
    for name in ("idefics3", "llava"):
        processor = transformers.AutoProcessor.from_pretrained(folder / name)
        reference = transformers.AutoModelForImageTextToText.from_pretrained(folder / name, dtype=torch.float32)
        model = genloop.load(folder / name, device="cpu", precision="fp32", kernels="stock")
        text = processor.apply_chat_template([turn("user", None, None, "?")], add_generation_prompt=True)
        given = {"text": [text], "images": [[Image.open(path) for path in paths[:2]]]}
        cases = {kind: processor(**given, return_tensors=kind) for kind in ("pt", "np", None)}
        want = reference(**cases["pt"]).logits[0, -1].numpy()
        for kind, inputs in cases.items():
            differences[f"{name} {kind}"] = float(abs(model.sequence(inputs).logits() - want).max())
        narrow = cases["pt"].to(torch.bfloat16)
        want = reference(**dict(narrow) | {"pixel_values": narrow["pixel_values"].float()}).logits[0, -1].numpy()
        differences[f"{name} bfloat16"] = float(abs(model.sequence(narrow).logits() - want).max())
    print(json.dumps(differences))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
