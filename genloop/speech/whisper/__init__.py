"""Whisper's windows and rules, over the same runs and beam search as text."""

from genloop.speech.whisper.source import source_inputs
from genloop.speech.whisper.windows import transcribe

__all__ = ["source_inputs", "transcribe"]
