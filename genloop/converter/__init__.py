"""Safetensors checkpoints to ONNX folders. Nothing here runs a model."""
