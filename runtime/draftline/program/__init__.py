"""Operators, weight formats and caches, as plain data. It knows no device and no ONNX."""
