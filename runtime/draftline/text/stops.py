"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped: str | None = None
        """The stop that was found."""

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        pending = self._held + text
        if found := [(index, stop) for stop in self._stops if (index := pending.find(stop)) >= 0]:
            (end, self.stopped), self._held = min(found), ""
            return pending[:end]
        safe = min((partial_start(pending, stop) for stop in self._stops), default=len(pending))
        self._held = pending[safe:]
        return pending[:safe]

    def flush(self) -> str:
        """The start of a stop that never completed."""
        return self._held


def partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    index = text.find(stop[0], max(0, len(text) - len(stop)))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
