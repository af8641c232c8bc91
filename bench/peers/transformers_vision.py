"""transformers in fp32 as a contender on pictures."""

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from bench.peers.clock import Clock


class TransformersBackend:
    def __init__(self, source: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.processor = AutoProcessor.from_pretrained(source)
        self.model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)

    def answer(self, image: str, question: str, count: int) -> tuple[float, float]:
        clock = Clock()
        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = self.processor(text=text, images=[Image.open(image)], return_tensors="pt")
        self.model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=clock)
        return clock.first_token, clock.step
