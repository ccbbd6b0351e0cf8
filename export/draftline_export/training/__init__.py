"""Trains a drafter for a bundle. Only this package, and the reader of pickles, needs torch."""
