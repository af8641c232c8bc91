"""Whisper, on the public loop: sequences, processors, samplers and beams."""

from genloop.speech.whisper.source import source_inputs
from genloop.speech.whisper.windows import transcribe

__all__ = ["source_inputs", "transcribe"]
