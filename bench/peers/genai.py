"""onnxruntime-genai as a contender, with its default settings."""

import json
import time

import numpy as np
import onnxruntime_genai as og
from numpy.typing import NDArray


class GenaiRunner:
    def __init__(self, source: str, threads: int) -> None:
        config = og.Config(source)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = og.Model(config)
        self.tokenizer = og.Tokenizer(self.model)  # genloop's start includes its tokenizer too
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
        params, length = og.GeneratorParams(self.model), len(tokens) + steps
        params.set_search_options(num_beams=width, max_length=length, min_length=length)
        generator = og.Generator(self.model, params)
        generator.append_tokens(np.array(tokens, np.int32))
        generator.generate_next_token()
        started, count = time.perf_counter(), 0
        while not generator.is_done():
            generator.generate_next_token()
            count += 1
        return (time.perf_counter() - started) / count
