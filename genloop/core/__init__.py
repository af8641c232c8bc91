"""Sequences, their cache, and the one caller of the decoder."""
