"""Runs a `Pass` on the decoder. Start with passes.py and executor.py."""
