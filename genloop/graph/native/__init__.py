"""Puts the native CPU kernels into a graph."""
