"""The ways from one checkpoint to its files in a bundle."""
