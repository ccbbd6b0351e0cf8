"""Finds and reads a published model's files."""
