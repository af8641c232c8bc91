"""Sequences as data, and the `Context` that computes their logits. Start with state.py and context.py."""
