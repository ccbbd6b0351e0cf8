"""Quantizes a model's matrices, and writes its weights file."""
