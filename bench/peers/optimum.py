"""optimum's own `generate` as a contender."""

import onnxruntime as ort
import torch
from optimum.onnxruntime import ORTModelForCausalLM

from bench.peers.clock import Clock


class OptimumBackend:
    def __init__(self, source: str, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        torch.set_num_threads(1)  # it only handles logits, and more threads would spin against onnxruntime's
        self.model = ORTModelForCausalLM.from_pretrained(source, session_options=options)

    def generated_step(self, tokens: list[int], count: int) -> float:
        ids = torch.tensor([tokens])
        clock = Clock()
        limits = {"max_new_tokens": count, "min_new_tokens": count}
        self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **limits)
        return clock.step
