"""Choosing a token from logits: samplers, logits processors, and the constraints that mask tokens out."""
