"""Audio in, text out: reading audio, the front ends, and the loops of Whisper and Parakeet."""
