"""What belongs to a model as a whole."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import tokenizers
from numpy.typing import NDArray

from genloop import arguments
from genloop.core.conditioner import Conditions
from genloop.core.content import Content, Inputs, token_ids
from genloop.core.context import Context
from genloop.core.identity import identity_of
from genloop.core.logits import read_logits
from genloop.core.self_check import choose_route
from genloop.core.vetting import open_encoder
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.engine import Engine, generate_all
from genloop.errors import InputError, ModelError, NumericsError
from genloop.executor.conditioning import Given
from genloop.kv.cache import Slot
from genloop.loading.decoder import open_decoder
from genloop.loading.session import Settings
from genloop.loading.sources import Source
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.sequence import Sequence
from genloop.text.messages import Messages
from genloop.text.template import ChatTemplate, template_options
from genloop.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from genloop.speech.transcript import Transcript
    from genloop.vision.pipeline import Vision

_PREPARE_OPTIONS = (
    "messages",
    "images",
    "tools",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class Model:
    """Made by `genloop.load`. Threads may share it."""

    def __init__(self, manifest: Manifest, device: Device, settings: Settings) -> None:
        tokenizer = Tokenizer(manifest.folder)
        decoder = open_decoder(manifest, device, settings)
        named_ends = (token for token in tokenizer.eos_ids if token < decoder.manifest.vocab_size)
        manifest = dataclasses.replace(decoder.manifest, eos_ids=tuple(dict.fromkeys([*manifest.eos_ids, *named_ends])))
        decoder = dataclasses.replace(decoder, manifest=manifest)
        self.vocab_size = manifest.vocab_size
        self.context_length = manifest.context_length
        self.eos_ids = manifest.eos_ids
        self.device = device.name
        self.kernels = "native" if decoder.library else "stock"
        self.instruction_set = decoder.library.instruction_set if decoder.library else None
        self.precision = decoder.prepared.precision
        self._manifest, self._prepared, self._tokenizer = manifest, decoder.prepared, tokenizer
        self._template = ChatTemplate(manifest.folder, tokenizer, manifest.context_length, manifest.title)

        route = choose_route(decoder)
        device = Device() if decoder.stage.pass_tokens else device  # an encoder is one long pass
        self._vision: Vision | None = None
        if "vision" in manifest.stages:
            from genloop.vision import pipeline

            self._vision = pipeline.Vision(manifest, device, settings, tokenizer, self._template)
        encoder = open_encoder(manifest, device, settings, decoder.stage) if "encoder" in manifest.stages else None
        if encoder and manifest.start_id is not None:
            tokenizer.bos = [manifest.start_id]
        others = [stage for stage in (self._vision and self._vision.stage, encoder, decoder.embedding) if stage]
        self.stages = {stage.name: stage for stage in (*others, decoder.first_pass, decoder.stage) if stage}

        self._context = Context(decoder, route, self._vision.split if self._vision else None, settings.prefix_reuse)
        self._conditions = Conditions(decoder, encoder, tokenizer, self._context.ports)
        self._identity = identity_of(decoder, others, route)
        if "native matmuls" in decoder.prepared.rewrites and not self._context.ports.inputs:
            # One pass pages the mapped weights in, so that the first sequence is as quick and as small as later ones.
            with contextlib.suppress(NumericsError):
                Context(decoder, route).next_logits(Slot(), np.zeros(1, np.int64), 1)

    def __repr__(self) -> str:
        return f"<Model {self._manifest.title}: {self.precision} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("A model cannot be pickled or copied. Load it in each process; threads can share one.")

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return self._tokenizer.backend

    @property
    def has_chat_template(self) -> bool:
        return self._template.exists

    @arguments.explains_options
    def encode(self, text: str, special: bool = True) -> list[int]:
        """Adds no BOS. With `special=False`, a control token's spelling is plain text."""
        return self._tokenizer.encode(text, special=special)

    @arguments.explains_options
    def decode(self, tokens: Iterable[int] | int, special: bool = False) -> str:
        """With `special=True`, control tokens are shown."""
        return self._tokenizer.decode(token_ids(tokens, self.vocab_size).tolist(), special=special)

    def prepare(
        self,
        messages: Messages,
        images: Any = None,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **options: Any,
    ) -> Inputs:
        """The chat template applied, ready for the reply. A str is one user message.

        `images` are paths, bytes, PIL images or arrays, and `options` are for their tiles and resolution.

        Options:
            tools: the JSON schemas of the functions that the model may call.
            chat_template_kwargs: the template's own variables, such as `{"enable_thinking": False}`.
            add_generation_prompt: whether to end with the header of the assistant's reply.
            continue_final_message: leaves the last message open, so that the model goes on with it.
        """
        arguments.refuse_unknown(options, [*_PREPARE_OPTIONS, *(self._vision.options if self._vision else ())])
        template = template_options(tools, chat_template_kwargs, add_generation_prompt, continue_final_message)
        if self._vision:
            return self._vision.prepare(messages, images, template, **options)
        self._refuse_images(images)
        ids = self._template.encode(self._template.render(messages, template))
        return Inputs(input_ids=np.array([ids], np.int64))

    def _text_digests(self) -> dict[str, str]:
        """Digests of what turns text and messages into ids, and of what ends a reply."""
        return {"tokenizer": self._tokenizer.digest(self.eos_ids), "template": self._template.digest}

    def _refuse_images(self, images: Any) -> None:
        if images is not None and not (isinstance(images, list | tuple) and not images):
            raise InputError(
                f"{self._manifest.title} has no vision stage, so it takes no images, and was given "
                f"images={reprlib.repr(images)}. Load a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )

    @arguments.explains_options
    def sequence(
        self,
        content: Content | None = None,
        *,
        adapter: Source | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Iterable[str] = (),
        source: Any = None,
        sample_rate: int | None = None,
    ) -> Sequence:
        """A new sequence. No template is applied.

        Options:
            adapter: a PEFT LoRA folder.
            inputs: further inputs of the decoder, each an array or a callback `(tokens) -> array` for the last token.
            outputs: further outputs that are computed at each step, for `seq.output`.
            source: an encoder's text, its audio (with `sample_rate`, for an array), or its inputs by name.
        """
        sequence = self._empty(self._conditions.given(adapter, inputs, source, sample_rate), outputs)
        if content is not None or source is not None:
            sequence.append(self._tokenizer.bos if content is None else content)
        return sequence

    def _empty(self, given: Given, outputs: Iterable[str] = ()) -> Sequence:
        sequence = Sequence(self._context, self._tokenizer, self._identity)
        sequence._slot.given, sequence._watched = given, self._context.ports.checked_outputs(outputs)
        return sequence

    @property
    def _takes_audio(self) -> bool:
        return "encoder" in self.stages and "input_ids" not in self.stages["encoder"].inputs

    def _prompted(self, prompt: Any) -> Sequence:
        """To an encoder-decoder, a prompt is its source."""
        return self.sequence(source=prompt) if "encoder" in self.stages else self.sequence(prompt)

    def transcribe(
        self,
        audio: Any,
        sample_rate: int | None = None,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        **options: Any,
    ) -> "Transcript":
        """Speech of any length as text. docs/speech.md has the options."""
        if not self._takes_audio:
            raise ModelError(f"{self._manifest.title} is not a speech model. Load Whisper or Parakeet.")
        from genloop.speech.whisper import transcribe

        return transcribe(
            self, audio, sample_rate=sample_rate, language=language, task=task, timestamps=timestamps, **options
        )

    def generate(
        self, prompts: Iterable[Content | Sequence], *, max_batch: int = 8, **options: Any
    ) -> list[Generation]:
        """Generates for each prompt, batched, with the options of `Sequence.generate`. The results are in order.

        No template is applied. With a `Sampler`, prompt i draws from `sampler.spawn(i)`.
        """
        return generate_all(Engine(self, max_batch), prompts, Options(**options))

    @arguments.explains_options
    def restore(
        self, path: Source, *, adapter: Source | None = None, inputs: Mapping[str, Any] | None = None
    ) -> Sequence:
        """The sequence that `seq.save` wrote. If its cache is from another device or kernels, it is computed anew.

        `adapter` says where its adapter is, if that has moved. `inputs` has its callbacks, which no file holds.
        """
        from genloop.core.saving import SavedSequence

        saved = SavedSequence(arguments.path("path", path), self._identity)
        sequence = self._empty(saved.given(self._conditions.given, adapter, inputs), saved.outputs)
        saved.fill(sequence)
        return sequence

    def logits(self, sequences: Iterable[Sequence]) -> NDArray[np.float32]:
        """`[len(sequences), vocab]`: the next token's logits for sequences of any lengths, computed together."""
        members = arguments.items("sequences", sequences, "Sequence objects")
        for index, member in enumerate(members):
            if not isinstance(member, Sequence):
                raise InputError(
                    f"Item {index} is a {type(member).__name__}. Make it a Sequence with model.sequence()."
                )
            if member._context is not self._context:
                raise InputError(f"Sequence {index} belongs to another model. Use model.sequence(seq.tokens).")
            member._require_tokens()
        if not members:
            return np.empty((0, self.vocab_size), np.float32)
        rows = {member: row for row, member in enumerate(dict.fromkeys(members))}
        logits = self._context.device.to_host(read_logits(list(rows), [1] * len(rows)), copy=False)
        return logits if len(rows) == len(members) else logits[[rows[member] for member in members]]
