"""The CPU device. `library` and `direct` work without ONNX Runtime."""
