"""What a loaded model with a token decoder consists of. The public `Model` holds one of these."""

import contextlib
import dataclasses
import functools
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.conditioning_builder import ConditioningBuilder
from genloop.core.context import Context
from genloop.core.fingerprint import Fingerprint
from genloop.core.logits import next_logits
from genloop.core.self_check import checked_route, checked_stage
from genloop.errors import InputError, NumericsError
from genloop.loading.decoder import Decoder, open_decoder
from genloop.loading.session import Settings
from genloop.loading.stages import declared_types, open_stage
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.runtime.dtypes import is_float
from genloop.runtime.stage import Stage
from genloop.sampling.recommended import Recommendation
from genloop.text.template import ChatTemplate
from genloop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from genloop.vision.pipeline import Vision

_PROBE_TOKENS = 64


class ModelParts:
    """Opens the stages that the manifest lists, checks them on the device, and joins them to a `Context`."""

    def __init__(self, manifest: Manifest, device: Device, settings: Settings) -> None:
        self.tokenizer = Tokenizer(manifest.folder)
        self.decoder = _with_tokenizers_ends(open_decoder(manifest, device, settings), self.tokenizer)
        manifest = self.decoder.manifest  # completed from the graph
        self.manifest = manifest
        self.template = ChatTemplate(manifest.folder, self.tokenizer, manifest.context_length, manifest.title)
        self.recommendation = Recommendation(manifest.folder)

        route = checked_route(self.decoder, self.tokenizer)
        if self.decoder.stage.pass_tokens:  # the device computes long passes wrongly, and an encoder is one long pass
            device = Device()
        self.vision: Vision | None = None
        if "vision" in manifest.stages:
            from genloop.vision import pipeline

            self.vision = pipeline.Vision(manifest, device, settings, self.tokenizer, self.template)
        encoder = _open_encoder(self.decoder, device, settings) if "encoder" in manifest.stages else None
        if encoder and manifest.start_id is not None:
            self.tokenizer.bos = [manifest.start_id]
        vision_stage = self.vision.stage if self.vision else None
        other_stages = [stage for stage in (vision_stage, encoder, self.decoder.embedding) if stage]
        decoder_stages = [stage for stage in (self.decoder.first_pass, self.decoder.stage) if stage]
        self.stages = {stage.name: stage for stage in other_stages + decoder_stages}

        encode_images = self.vision.encode_images if self.vision else None
        self.context = Context(self.decoder, route, self.tokenizer, encode_images, settings.prefix_reuse)
        self.conditioning_builder = ConditioningBuilder(self.context, encoder, functools.partial(_read_audio, manifest))
        self.fingerprint = Fingerprint(self.decoder, other_stages, route)
        if "native matmuls" in self.decoder.prepared.rewrites and not self.context.io.inputs:
            self._page_weights_in()

    def close(self) -> None:
        """Frees all but the stages, which the model closes."""
        self.context.shut_down()
        self.decoder.close()
        self.conditioning_builder.forget_adapters()
        if self.vision:
            self.vision.forget_images()

    def refuse_images(self, images: Any) -> None:
        """For a model without a vision stage."""
        if images is not None and not (isinstance(images, list | tuple) and not images):
            raise InputError(
                f"{self.manifest.title} has no vision stage, so it takes no images, and was given "
                f"images={reprlib.repr(images)}. Load a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )

    def _page_weights_in(self) -> None:
        """The weights are memory-mapped. After one pass, the first sequence is as quick and as small as later ones."""
        context = Context(self.decoder, self.context.route, self.tokenizer)
        state = context.new_state()
        state.append(0)
        with contextlib.suppress(NumericsError):
            next_logits(context, state)


def takes_audio(stages: Mapping[str, Stage]) -> bool:
    return "encoder" in stages and "input_ids" not in stages["encoder"].inputs


def _with_tokenizers_ends(decoder: Decoder, tokenizer: Tokenizer) -> Decoder:
    """Adds the end tokens that only the tokenizer's configs name."""
    manifest = decoder.manifest
    named = [token for token in tokenizer.eos_ids if token < manifest.vocab_size]
    eos_ids = tuple(dict.fromkeys([*manifest.eos_ids, *named]))
    return dataclasses.replace(decoder, manifest=dataclasses.replace(manifest, eos_ids=eos_ids))


def _open_encoder(decoder: Decoder, device: Device, settings: Settings) -> Stage:
    """Its outputs get the types in which the decoder takes them."""
    types = declared_types(decoder.stage.inputs)
    open_on = functools.partial(open_stage, "encoder", decoder.manifest, settings=settings, output_types=types)
    return checked_stage(open_on, device, _probe_encoder)


def _probe_encoder(encoder: Stage) -> list[NDArray[Any]]:
    """Each float output for a made-up source, as one row."""
    rng = np.random.default_rng(0)
    inputs: dict[str, NDArray[Any]] = {}
    for name, spec in encoder.inputs.items():
        # Only Whisper's encoder takes floats, and an export of it may leave their axes unsized.
        usual = (1, 80, 3000) if len(spec.shape) == 3 else (1, _PROBE_TOKENS)
        shape = [axis if isinstance(axis, int) else size for axis, size in zip(spec.shape, usual, strict=False)]
        if is_float(spec.dtype):
            inputs[name] = rng.uniform(-1, 1, shape)
        else:
            inputs[name] = rng.integers(1, 32 if "ids" in name else 2, shape)  # a mask is all ones
    return [output.reshape(1, -1) for output in encoder.run(inputs).values() if is_float(output.dtype)]


def _read_audio(manifest: Manifest, audio: Any, sample_rate: Any) -> Mapping[str, Any]:
    from genloop.speech.whisper import source_inputs

    return source_inputs(manifest, audio, sample_rate)
