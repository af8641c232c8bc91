"""onnxruntime-genai as a contender, with its default settings."""

import json
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
from numpy.typing import NDArray


class GenaiBackend:
    def __init__(self, source: str, threads: int) -> None:
        config = og.Config(source)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = og.Model(config)
        self.tokenizer = og.Tokenizer(self.model)  # genloop's start includes its tokenizer too
        self.pad = json.loads(Path(source, "genai_config.json").read_bytes())["model"]["pad_token_id"]
        self.generator = None

    def start(self, tokens: list[int]) -> NDArray:
        self.generator = None
        self.generator = og.Generator(self.model, og.GeneratorParams(self.model))
        return self.extend(tokens)

    def extend(self, tokens: list[int]) -> NDArray:
        self.generator.append_tokens(np.array(tokens, np.int32))
        return self.generator.get_logits().reshape(-1)

    def rewind(self, length: int) -> None:
        self.generator.rewind_to(length)

    def beam_steps(self, tokens: list[int], width: int, steps: int) -> float:
        params = og.GeneratorParams(self.model)
        length = len(tokens) + steps
        params.set_search_options(num_beams=width, max_length=length, min_length=length)
        generator = og.Generator(self.model, params)
        generator.append_tokens(np.array(tokens, np.int32))
        generator.generate_next_token()
        started = time.perf_counter()
        count = 0
        while not generator.is_done():
            generator.generate_next_token()
            count += 1
        return (time.perf_counter() - started) / count

    def generate_many(self, jobs: list[tuple[list[int], int]], max_batch: int) -> float:
        """Static batches: padded to the longest prompt, and run until the longest answer is done."""
        started = time.perf_counter()
        for first in range(0, len(jobs), max_batch):
            prompts, counts = zip(*jobs[first : first + max_batch], strict=True)
            width = max(map(len, prompts))
            params = og.GeneratorParams(self.model)
            length = width + max(counts)
            params.set_search_options(batch_size=len(prompts), max_length=length, min_length=length)
            generator = og.Generator(self.model, params)
            padded = [prompt + [self.pad] * (width - len(prompt)) for prompt in prompts]
            generator.append_tokens(np.array(padded, np.int32))
            while not generator.is_done():
                generator.generate_next_token()
        return time.perf_counter() - started
