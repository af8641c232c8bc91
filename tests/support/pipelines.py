"""The tiny vision and speech checkpoints of `write_architecture`.

Each function writes the tokenizer and the processor's configs, and returns config.json's content and the tensors.
"""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.tiny import CONFIG, byte_level_tokenizer, write_tokenizer
from tests.support.weights import linear, text_weights, tower_weights, whisper_weights, width_of

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LANGUAGES = ("en", "zh", "de", "es")
_PIXELS = {"do_convert_rgb": True, "do_normalize": True, "do_rescale": True, "do_resize": True}


def _write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _image_tokenizer(folder, *more):
    """Returns the image token's id, and the number of tokens."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<image>", *more])
    write_tokenizer(folder, tokenizer, template=None)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer.token_to_id("<image>"), tokenizer.get_vocab_size()


def idefics3(folder, rng, settings, kind="idefics3", title="Idefics3"):
    """Tiles of 32 pixels make 4 tokens each, and a picture's longer side is two tiles."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    image, count = _image_tokenizer(folder, "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places)
    config = {"model_type": kind, "image_token_id": image, "scale_factor": 2, "text_config": CONFIG} | settings
    text = config["text_config"] = config["text_config"] | {"vocab_size": count}
    config.setdefault("tie_word_embeddings", text.get("tie_word_embeddings", False))
    tower = config["vision_config"] = TOWER | {"model_type": f"{kind}_vision"} | settings.get("vision_config", {})
    size, joined = tower["image_size"], config["scale_factor"]
    processor = {"processor_class": f"{title}Processor"}
    pictures = _PIXELS | {"image_processor_type": f"{title}ImageProcessor", "do_image_splitting": True, "do_pad": True}
    pictures |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1, "rescale_factor": 1 / 255}
    pictures |= {"max_image_size": {"longest_edge": size}, "size": {"longest_edge": 2 * size}}
    rows = (size // tower["patch_size"] // joined) ** 2
    _write(folder, preprocessor_config=pictures | processor, processor_config=processor | {"image_seq_len": rows})
    weights = {
        re.sub(r"^(model|transformer)\.", "model.text_model.", name): w for name, w in text_weights(rng, text).items()
    }
    weights |= tower_weights(rng, "model.vision_model", tower)
    columns = tower["hidden_size"] * joined**2
    return config, weights | linear(rng, "model.connector.modality_projection.proj", width_of(text), columns, False)


def smolvlm(folder, rng, settings):
    return idefics3(folder, rng, settings, "smolvlm", "SmolVLM")


def llava(folder, rng, settings):
    """A picture of 32 pixels makes 16 tokens. The tensors have the names of the published checkpoints."""
    image, _ = _image_tokenizer(folder)
    config = {"model_type": "llava", "image_token_index": image, "text_config": CONFIG} | settings
    tower = TOWER | {"model_type": "clip_vision_model", "num_hidden_layers": 3} | settings.get("vision_config", {})
    config["vision_config"], text, size = tower, config["text_config"], tower["image_size"]
    clip = tower["model_type"] == "clip_vision_model"
    if not clip:
        tower["vision_use_head"] = False
    strategy = config.setdefault("vision_feature_select_strategy", "default" if clip else "full")
    pictures = _PIXELS | {"processor_class": "LlavaProcessor", "resample": 3, "rescale_factor": 1 / 255}
    if clip:
        pictures |= {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": size}}
        pictures |= {"do_center_crop": True, "crop_size": {"height": size, "width": size}}
        pictures |= {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
    else:
        pictures |= {"image_processor_type": "SiglipImageProcessor", "size": {"height": size, "width": size}}
        pictures |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = {"processor_class": "LlavaProcessor", "image_token": "<image>", "patch_size": tower["patch_size"]}
    processor |= {"num_additional_image_tokens": int(clip), "vision_feature_select_strategy": strategy}
    _write(folder, preprocessor_config=pictures, processor_config=processor)
    weights = {
        f"language_model.{name.replace('transformer.', 'model.')}": w for name, w in text_weights(rng, text).items()
    }
    weights |= tower_weights(rng, "vision_tower.vision_model", tower)
    chosen, bias = config.get("vision_feature_layer"), config.get("multimodal_projector_bias", True)
    hidden, columns = width_of(text), tower["hidden_size"] * (len(chosen) if isinstance(chosen, list) else 1)
    weights |= linear(rng, "multi_modal_projector.linear_1", hidden, columns, bias)
    return config, weights | linear(rng, "multi_modal_projector.linear_2", hidden, hidden, bias)


def whisper(folder, rng, settings):
    """256 byte tokens, then the control tokens in Whisper's order, with four languages, and the timestamps."""
    tasks = ["translate", "transcribe"]
    control = ["endoftext", "startoftranscript", *LANGUAGES, *tasks]
    control += ["startoflm", "startofprev", "nospeech", "notimestamps"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in control])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(settings.get("max_source_positions", 1500) + 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in control}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    tokens["begin_suppress_tokens"] = [tokenizer.token_to_id("Ġ"), ids["endoftext"]]
    config = {"model_type": "whisper", "is_encoder_decoder": True, "vocab_size": tokenizer.get_vocab_size(), **tokens}
    config |= {"d_model": 64, "num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448}
    config |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 96}
    config |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 160} | settings
    suppressed = ["startoftranscript", *tasks, "startoflm", "startofprev", "nospeech"]
    generation = tokens | {
        "is_multilingual": True,
        "lang_to_id": {f"<|{language}|>": ids[language] for language in LANGUAGES},
        "task_to_id": {task: ids[task] for task in tasks},
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "max_initial_timestamp_index": 50,
        "max_length": config["max_target_positions"],
        "suppress_tokens": [1, 2, 7, *(ids[name] for name in suppressed)],
    }
    frames = 2 * config["max_source_positions"]
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "processor_class": "WhisperProcessor"}
    features |= {"feature_size": config["num_mel_bins"], "sampling_rate": 16000, "n_fft": 400, "hop_length": 160}
    features |= {"chunk_length": frames // 100, "nb_max_frames": frames, "n_samples": 160 * frames}
    names = dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"], "<|endoftext|>")
    _write(folder, generation_config=generation, preprocessor_config=features, tokenizer_config=names)
    weights = whisper_weights(rng, config)
    if not config.get("tie_word_embeddings", True):
        weights |= linear(rng, "proj_out", config["vocab_size"], config["d_model"], bias=False)
    return config, weights
