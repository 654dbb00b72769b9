"""Writes a policy as an ONNX model, which runs without JAX."""
