"""Whisper's long-form transcription, on the same runs and beam search as text.

transcription.py  the loop over windows
seeking.py        where a window starts and ends, and how much of its result is accepted
decoding.py       one window to tokens, with language detection and temperature fallback
tokens.py         control tokens, and the processors for suppression and timestamps
source.py         audio to the encoder's input
"""

from genloop.speech.whisper.source import source_inputs
from genloop.speech.whisper.transcription import transcribe

__all__ = ["source_inputs", "transcribe"]
