"""Engines that TensorRT builds on first use, driven directly."""
