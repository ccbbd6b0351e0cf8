"""Spends a pass's rows. Nothing here knows a particular drafter or device."""
