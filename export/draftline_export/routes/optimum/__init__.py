"""Architectures outside the families: traced by Optimum, checked, and fitted to a bundle."""
