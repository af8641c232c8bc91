"""Runs in the reference environment: `outside_speech.py TASK FOLDER [CHECKPOINT]`.

FOLDER holds clips as 16 kHz NAME.npy, and gets what transformers makes of them.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

VOCABULARY = 12  # with the blank, which is last


def clips_in(folder):
    return {path.stem: np.load(path) for path in sorted(folder.glob("*.npy"))}


def whisper(folder, checkpoint):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer, results, features = transformers.AutoTokenizer.from_pretrained(checkpoint), {}, {}
    for name, samples in clips_in(folder).items():
        for mels in (128, 80):
            extracted = transformers.WhisperFeatureExtractor(mels)(samples, sampling_rate=16000, return_tensors="pt")
            features[f"{name}-{mels}"] = extracted.input_features[0].numpy()
        for case, options in json.loads((folder / "cases.json").read_text())[name].items():
            if "prompt" in options:
                options["prompt_ids"] = tokenizer.get_prompt_ids(options.pop("prompt"), return_tensors="pt")
            options["return_timestamps"] = options.pop("timestamps", False)
            options["num_beams"] = options.pop("beams", 1)
            results[f"{name}-{case}"] = model.generate(extracted.input_features, **options)[0].tolist()
    np.savez(folder / "features.npz", **features)
    (folder / "results.json").write_text(json.dumps(results))


class Graph(torch.nn.Module):
    def __init__(self, model, forward):
        super().__init__()
        self.model, self.forward = model, forward


def export(model, folder, pieces):
    """With the signatures of NeMo's exports, as a sherpa-onnx folder."""
    is_ctc = hasattr(model, "ctc_head")

    def encode(signal, length):
        mask = torch.arange(signal.shape[2])[None] < length[:, None]
        output = model.encoder(signal.transpose(1, 2), mask)
        if is_ctc:
            return model.ctc_head(output.last_hidden_state).log_softmax(-1)
        return output.last_hidden_state.transpose(1, 2), output.attention_mask.sum(-1)

    def predict(targets, length, hidden, cell):
        output, (hidden, cell) = model.decoder.lstm(model.decoder.embedding(targets), (hidden, cell))
        return output.transpose(1, 2), length + 0, hidden, cell

    def join(frame, prediction):
        frame, prediction = frame.transpose(1, 2), prediction.transpose(1, 2)
        return model.joint(model.decoder.decoder_projector(prediction), model.encoder_projector(frame))[:, None]

    def save(stem, forward, inputs, outputs, axes=None):
        names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        path = str(folder / f"{stem}.onnx")
        torch.onnx.export(Graph(model, forward).eval(), tuple(inputs.values()), path, dynamo=False, **names)

    folder.mkdir()
    (folder / "tokens.txt").write_text(
        "".join(f"{piece} {at}\n" for at, piece in enumerate([*pieces, "<blk>"])), "utf-8"
    )
    encoder = model.config.encoder_config
    inputs = {"audio_signal": torch.randn(1, encoder.num_mel_bins, 100), "length": torch.tensor([100])}
    axes = {"audio_signal": {2: "hops"}, "outputs": {1 if is_ctc else 2: "frames"}}
    save("model" if is_ctc else "encoder", encode, inputs, ["outputs", "encoded_lengths"][: 2 - is_ctc], axes)
    if not is_ctc:
        width, one = model.config.decoder_hidden_size, torch.ones(1, 1, dtype=torch.int32)
        states = {name: torch.zeros(2, 1, width) for name in ("states.1", "onnx::Slice_3")}
        inputs = {"targets": one, "target_length": one[0].clone()} | states
        save("decoder", predict, inputs, ["outputs", "prednet_lengths", "states", "next"])
        inputs = {
            "encoder_outputs": torch.zeros(1, encoder.hidden_size, 1),
            "decoder_outputs": torch.zeros(1, width, 1),
        }
        save("joiner", join, inputs, ["outputs"])


def steps_of(model, samples):
    """Every step's token and duration, blanks included."""
    extractor = transformers.ParakeetFeatureExtractor(model.config.encoder_config.num_mel_bins)
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt")
    if hasattr(model, "ctc_head"):
        return [[token, 1] for token in model.generate(**inputs)[0].tolist()]
    blank, outputs = model.config.blank_token_id, model.joint.head.out_features
    fixed = {"suppress_tokens": list(range(blank + 1, outputs)) or None, "eos_token_id": None}
    fixed["max_new_tokens"] = len(samples) // (100 if outputs == blank + 1 else 600)  # a TDT may never move on
    found = model.generate(**inputs, decoder_start_token_id=blank, **fixed)
    return torch.stack([found.sequences[0], found.durations[0]], 1)[1:].tolist()


def balance(model, head, samples):
    """Plain random weights say the same thing at every step. This makes all outputs common, and blanks more so."""
    seen = []
    hook = head.register_forward_hook(lambda module, inputs, output: seen.append(output.flatten(0, -2).clone()))
    steps_of(model, samples)
    hook.remove()
    head.bias -= torch.cat(seen).mean(0)
    head.bias[VOCABULARY - 1] += 1.5 * torch.cat(seen).std(0).mean()
    head.bias[VOCABULARY : VOCABULARY + 1] -= torch.cat(seen).std(0).mean()  # duration 0


def tiny_parakeet(loop, mels, seed, samples):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    sizes |= {"subsampling_conv_channels": 8, "initializer_range": 0.3, "num_mel_bins": mels}
    settings = {"vocab_size": VOCABULARY, "encoder_config": sizes, "pad_token_id": VOCABULARY - 1}
    settings |= {} if loop == "CTC" else {"blank_token_id": VOCABULARY - 1, "decoder_hidden_size": 24}
    torch.manual_seed(seed)
    config = getattr(transformers, f"Parakeet{loop}Config")(**settings, initializer_range=0.3)
    model = getattr(transformers, f"ParakeetFor{loop}")(config).eval()
    for parameter in () if loop == "CTC" else model.decoder.parameters():
        parameter.normal_(0, 0.4)
    balance(model, model.ctc_head if loop == "CTC" else model.joint.head, samples)
    return model


def suits_tdt(results):
    """Duration 0 occurs, but never as often in a row as NeMo's cap, which transformers lacks."""
    durations = " ".join("".join(str(duration) for _, duration in steps) for steps in results.values())
    return durations.count("0") > 10 and "0" * 10 not in durations


def wide_features(samples, mels):
    """In float64 from the spectrum on. In float32, normalizing a nearly empty band magnifies rounding to 1.6e-3."""
    extractor = transformers.ParakeetFeatureExtractor(mels)
    extract, extractor.mel_filters = extractor._torch_extract_fbank_features, extractor.mel_filters.double()
    extractor._torch_extract_fbank_features = lambda waveform, device: extract(waveform.double(), device)
    torch.set_default_dtype(torch.float64)  # for its window
    features = extractor(samples, sampling_rate=16000).input_features[0].numpy()
    torch.set_default_dtype(torch.float32)
    assert features.dtype == np.float64
    return features


def tiny_parakeets(folder):
    clips, results = clips_in(folder), {}
    for loop, mels in (("CTC", 80), ("RNNT", 80), ("TDT", 128)):
        for seed in range(50):
            model = tiny_parakeet(loop, mels, seed, clips["jfk"][:48000])
            results[loop.lower()] = {name: steps_of(model, samples) for name, samples in clips.items()}
            if loop != "TDT" or suits_tdt(results["tdt"]):
                break
        export(model, folder / loop.lower(), [f"\u2581{token}" for token in range(VOCABULARY - 1)])
    features = {f"{name}-{mels}": wide_features(clips[name], mels) for name in clips for mels in (80, 128)}
    np.savez(folder / "features.npz", **features)
    (folder / "results.json").write_text(json.dumps(results))


def real_parakeet(folder, hub_id):
    model = transformers.ParakeetForCTC.from_pretrained(hub_id, dtype=torch.float32).eval()
    results = {name: steps_of(model, samples) for name, samples in clips_in(folder).items()}
    pieces = transformers.AutoTokenizer.from_pretrained(hub_id).convert_ids_to_tokens(
        range(model.config.vocab_size - 1)
    )
    export(model, folder / "ctc", pieces)
    (folder / "results.json").write_text(json.dumps({"ctc": results}))


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
