"""ONNX Runtime's own operators, on a CPU or through its CUDA provider."""
