"""The public `Model`. It checks arguments, and leaves the work to its `ModelParts`."""

import gc
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypedDict, Unpack

import numpy as np
import tokenizers
from numpy.typing import NDArray

from genloop import arguments, batched
from genloop.core.content import Content, Inputs, token_ids
from genloop.core.context import ModelStats
from genloop.decoding.options import BatchOptions
from genloop.decoding.results import Generation
from genloop.decoding.scoring import Score
from genloop.errors import InputError, ModelError, model_is_closed
from genloop.loading.sources import Source
from genloop.parts import ModelParts, takes_audio
from genloop.sampling.sampler import Processor, Sampler
from genloop.sampling.stateful import AnySampler
from genloop.sequence import Sequence
from genloop.storage.entries import Lease
from genloop.text.messages import Messages
from genloop.text.template import template_options

if TYPE_CHECKING:
    from genloop.decoding.drafts import AnyDrafter
    from genloop.sampling.constraints import Constraint
    from genloop.speech.parakeet.recognizer import Recognizer
    from genloop.speech.transcript import OnProgress, Transcript

_PREPARE_OPTIONS = (
    "messages",
    "images",
    "tools",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class ImageSizes(TypedDict, total=False):
    """The options of `Model.prepare` that make an image's input smaller."""

    max_tiles: int | None
    resolution: int | None


class TranscribeOptions(TypedDict, total=False):
    """Whisper takes all but `chunk_seconds`, and Parakeet the first four."""

    chunk_seconds: float
    sampler: AnySampler | None
    processors: Iterable[Processor]
    progress: "OnProgress | None"
    prompt: str | None
    condition: bool
    beams: int | None
    fallback: Iterable[float] | None
    seed: int
    max_tokens: int
    min_tokens: int
    stop: str | Iterable[str]
    constraint: "Constraint | None"
    drafter: "AnyDrafter | None"
    draft_tokens: int | None


class Model:
    """Made by `genloop.load`. Threads may share it."""

    def __init__(self, backend: "ModelParts | Recognizer") -> None:
        self._backend = backend
        self._is_closed = False
        self.stages = backend.stages
        if isinstance(backend, ModelParts):
            main_stage = backend.decoder.stage
            library = backend.decoder.library
            self.vocab_size = backend.manifest.vocab_size
            self.context_length = backend.manifest.context_length
            self.eos_ids = backend.manifest.eos_ids
            self.bos_id = backend.tokenizer.bos_id
        else:
            main_stage = backend.stages["encoder"]
            library = backend.library
            self.vocab_size = len(backend.pieces.spellings)
            self.context_length = 0
            self.eos_ids = ()
            self.bos_id = None
            self.loop = backend.loop.name
            self.pieces = backend.pieces.spellings
            self.blank_id = backend.pieces.blank
        self.device = main_stage.device.name
        self.precision = main_stage.precision
        self.kernels = "native" if library else "stock"
        self.instruction_set = library.instruction_set if library else None

    def __repr__(self) -> str:
        status = "closed" if self._is_closed else f"{self.precision} on {self.device}"
        return f"<Model {self._backend.manifest.title}: {status}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("A model cannot be pickled or copied. Load it in each process; threads can share one.")

    def close(self) -> None:
        """Frees its sessions, its files and its device memory, and closes its sequences, whose tokens stay readable.

        It waits for a pass that another thread is in. That thread's next pass raises an InputError.
        """
        backend = self._backend
        if isinstance(backend, ModelParts):
            backend.close()
        self._is_closed = True
        for stage in self.stages.values():
            stage.close()
        if isinstance(backend.manifest.lease, Lease):
            backend.manifest.lease.release()
        gc.collect()  # a binding that a dead cycle holds would keep its session
        for stage in self.stages.values():
            stage.device.release_pooled_memory()

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return parts_of(self).tokenizer.backend

    @property
    def stats(self) -> ModelStats:
        """A snapshot of its passes, its computed and reused tokens since the load, and the cache in use now."""
        return parts_of(self).context.stats()

    @property
    def has_chat_template(self) -> bool:
        return isinstance(self._backend, ModelParts) and self._backend.template.exists

    @arguments.explains_options
    def encode(self, text: str, special: bool = True) -> list[int]:
        """Adds no BOS. With `special=False`, a control token's spelling is plain text."""
        return parts_of(self).tokenizer.encode(text, special=special)

    @arguments.explains_options
    def decode(self, tokens: Iterable[int] | int, special: bool = False) -> str:
        """With `special=True`, control tokens are shown."""
        ids = token_ids(tokens, self.vocab_size).tolist()
        if isinstance(self._backend, ModelParts):
            return self._backend.tokenizer.decode(ids, special=special)
        return self._backend.pieces.decode(ids, special)

    def token_bytes(self, id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. A control token is spelt out."""
        token = int(token_ids(arguments.integer("id", id), self.vocab_size)[0])
        if isinstance(self._backend, ModelParts):
            return self._backend.tokenizer.token_bytes(token)
        return self._backend.pieces.token_bytes(token)

    @arguments.explains_options
    def recommended_sampler(self, seed: int | None = None) -> Sampler:
        """A new `Sampler` as generation_config.json or else genai_config.json has it. Greedy if they say nothing."""
        return parts_of(self).recommendation.sampler(seed)

    def prepare(
        self,
        messages: Messages,
        images: Any = None,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **options: Unpack[ImageSizes],
    ) -> Inputs:
        """The chat template applied, ready for the reply. A str is one user message.

        `images` are paths, bytes, PIL images or arrays, and `options` are for their tiles and resolution.

        Options:
            tools: the JSON schemas of the functions that the model may call.
            chat_template_kwargs: the template's own variables, such as `{"enable_thinking": False}`.
            add_generation_prompt: whether to end with the header of the assistant's reply.
            continue_final_message: leaves the last message open, so that the model goes on with it.
        """
        parts = parts_of(self)
        arguments.refuse_unknown(options, [*_PREPARE_OPTIONS, *(parts.vision.options if parts.vision else ())])
        template = template_options(tools, chat_template_kwargs, add_generation_prompt, continue_final_message)
        if parts.vision:
            return parts.vision.prepare(messages, images, template, **options)
        parts.refuse_images(images)
        ids = parts.template.encode(parts.template.render(messages, template))
        return Inputs(input_ids=np.array([ids], np.int64))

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
        parts = parts_of(self)
        state = parts.context.new_state(parts.conditioning_builder.make(adapter, inputs, source, sample_rate), outputs)
        sequence = Sequence(parts.context, state, parts.fingerprint)
        if content is not None:
            sequence.append(content)
        elif source is not None:
            sequence.append(parts.tokenizer.bos)
        return sequence

    def transcribe(
        self,
        audio: Any,
        sample_rate: int | None = None,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        **options: Unpack[TranscribeOptions],
    ) -> "Transcript":
        """Speech of any length as text. docs/speech.md has the options."""
        backend = self._backend
        if self._is_closed:
            raise model_is_closed()
        given: dict[str, Any] = dict(options)  # each kind of model refuses those that it does not take
        if not isinstance(backend, ModelParts):
            return backend.transcribe(audio, sample_rate, language, task, timestamps, **given)
        if not takes_audio(self.stages):
            raise ModelError(f"{backend.manifest.title} is not a speech model. Load Whisper or Parakeet.")
        from genloop.speech.whisper import transcribe

        return transcribe(backend.conditioning_builder, audio, sample_rate, language, task, timestamps, **given)

    def generate(
        self,
        prompts: Iterable[Content | Sequence],
        *,
        max_batch: int = 8,
        sampler: AnySampler | Iterable[AnySampler | None] | None = None,
        **options: Unpack[BatchOptions],
    ) -> list[Generation]:
        """Generates for each prompt, batched, with the options of `Sequence.generate`. The results are in order.

        No template is applied. With a `Sampler` or a `StatefulSampler`, prompt i draws from `sampler.spawn(i)`. A list
        has a sampler for each prompt, and those are used as they are.
        """
        return batched.generate(parts_of(self).context, self._sequence_for, prompts, max_batch, sampler, options)

    @arguments.explains_options
    def restore(
        self, path: Source, *, adapter: Source | None = None, inputs: Mapping[str, Any] | None = None
    ) -> Sequence:
        """The sequence that `seq.save` wrote. If its cache is from another device or kernels, it is computed anew.

        `adapter` says where its adapter is, if that has moved. `inputs` has its callbacks, which no file holds.
        """
        from genloop.core.saving import restore

        parts = parts_of(self)
        state = restore(parts.conditioning_builder, arguments.path("path", path), parts.fingerprint, adapter, inputs)
        return Sequence(parts.context, state, parts.fingerprint)

    @arguments.explains_options
    def logits(self, sequences: Iterable[Sequence], *, last: int | None = None) -> NDArray[np.float32]:
        """`[len(sequences), vocab]`: the next token's logits for sequences of any lengths, computed together.

        With `last`, it is `[len(sequences), last, vocab]`, with a row after each one's last tokens.
        """
        return batched.logits(parts_of(self).context, sequences, last)

    def score(self, pairs: Iterable[tuple[Content | Sequence, Content]]) -> list[Score]:
        """For each (context, continuation), the continuation's log-probabilities. Equal contexts are computed once.

        No template is applied. A context that is a `Sequence` is left as it was.
        """
        return batched.score(parts_of(self).context, self._sequence_for, pairs)

    def _sequence_for(self, prompt: Any) -> Sequence:
        return sequence_for_prompt(self, prompt)


# The rest is for genloop's own modules.


def backend_of(model: Model) -> "ModelParts | Recognizer":
    return model._backend  # noqa: SLF001


def parts_of(model: Model) -> ModelParts:
    """Whatever needs tokens and sequences starts here."""
    backend = backend_of(model)
    if not isinstance(backend, ModelParts):
        raise ModelError(
            f"{backend.manifest.title} is a speech recognizer, which has no sequences of tokens. "
            "Use model.transcribe, or `genloop transcribe`."
        )
    backend.context.require_running()
    return backend


def sequence_for_prompt(model: Model, prompt: Any) -> Sequence:
    """To an encoder-decoder, a prompt is its source."""
    return model.sequence(source=prompt) if "encoder" in model.stages else model.sequence(prompt)
