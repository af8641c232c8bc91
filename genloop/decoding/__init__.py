"""Generating tokens: one run, many runs in shared passes, beams, and speculation. Start with run.py."""
