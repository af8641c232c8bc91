"""Devices and onnxruntime sessions."""
