"""Shares each model's pages among the sequences that use it."""
