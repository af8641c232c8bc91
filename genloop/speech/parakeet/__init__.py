"""Parakeet and its NeMo relatives, which walk audio frames by CTC or with a transducer."""
