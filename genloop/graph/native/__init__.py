"""Passes that put the native CPU kernels into a graph.

linear.py, rowwise.py, attention.py and unmasked.py replace stock operators by steps (steps.py), one node for each.
chains.py then joins neighbouring steps into Chain nodes, and packing.py writes their weights.
"""
