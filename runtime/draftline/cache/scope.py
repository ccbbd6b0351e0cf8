"""Whose cached texts a request may reuse, and how much of its own others may."""

from collections.abc import Hashable
from typing import NamedTuple


class Scope(NamedTuple):
    """If any start of a prompt could be reused, the count of cached tokens and the time to the
    first token would tell a stranger, token by token, whether a guess at that prompt is right."""

    salt: Hashable = None
    """Requests with different salts share nothing."""
    hidden: int = 0
    """So many of its first positions are reused only in whole pages, or all together."""

    def hiding(self, positions: int) -> "Scope":
        """For a drafter's cache, which holds the same text in positions of its own."""
        return self._replace(hidden=positions) if self.hidden else self


OPEN = Scope()
