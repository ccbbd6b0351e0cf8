"""Runs many requests, a step at a time."""
