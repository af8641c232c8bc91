"""Passes that bring the graphs of every exporter into the one form that the rest of genloop knows.

The largest is shared_cache.py, which turns spelt-out attention into GroupQueryAttention. It reads the graph with
attention_patterns.py, rotary.py, position_values.py and shapes.py, tidies it with tidy.py and fusions.py, and checks
its own result by running both graphs without their weights (weightless.py and probe.py).
"""
