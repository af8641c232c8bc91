"""Whisper in each runtime: greedy and without temperature fallback, from samples that are already decoded."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW = 30 * 16000  # the samples that Whisper's encoder takes at a time


class Transcriber:
    def text(self, samples: NDArray) -> str:
        raise NotImplementedError

    def transcribe_all(self, clips: list[str]) -> dict[str, Any]:
        recordings = list(map(np.load, clips))
        started = time.perf_counter()
        texts = list(map(self.text, recordings))
        return {"seconds": time.perf_counter() - started, "texts": texts}


class Genloop(Transcriber):
    def __init__(self, source: str, threads: int, precision: str | None = None) -> None:
        import genloop

        # Each round has the same audio, so it would find its prompts in the cache.
        self.model = genloop.load(source, device="cpu", threads=threads, precision=precision, prefix_reuse=False)

    def text(self, samples: NDArray) -> str:
        return self.model.transcribe(samples, 16000, fallback=()).text

    def words_in_file(self, path: str) -> int:
        return len(self.model.transcribe(path).text.split())


class Transformers(Transcriber):
    def __init__(self, source: str, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
        self.processor = transformers.WhisperProcessor.from_pretrained(source)

    def text(self, samples: NDArray) -> str:
        is_long = len(samples) > WINDOW
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
        inputs = self.processor(samples, sampling_rate=16000, return_tensors="pt", **whole)
        tokens = self.model.generate(**inputs, num_beams=1, do_sample=False, return_timestamps=is_long)
        return self.processor.decode(tokens[0], skip_special_tokens=True)


class FasterWhisper(Transcriber):
    """It alone is told the language, since detecting that costs it another run of the encoder."""

    def __init__(self, source: str, threads: int) -> None:
        from faster_whisper import WhisperModel

        self.model = WhisperModel(source, device="cpu", compute_type="int8", cpu_threads=threads)

    def text(self, samples: NDArray) -> str:
        options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": len(samples) <= WINDOW}
        return "".join(segment.text for segment in self.model.transcribe(samples, **options)[0])
