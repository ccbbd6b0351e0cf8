"""Puts a whole bundle on the disk, or nothing."""
