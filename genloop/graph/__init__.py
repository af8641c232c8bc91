"""ONNX in, ONNX out. `pipeline.py` lists the passes."""
