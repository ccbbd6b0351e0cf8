"""Finds stop strings in streamed text."""

from bisect import bisect_left
from collections.abc import Iterable


class StopScanner:
    """Text is ruled out as the start of a stop only once, so near misses cost little."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.stopped: str | None = None
        """The stop that was found."""

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop."""
        if not (text and self._stops):
            return text
        seen, pending = len(self._held), self._held + text
        places = ((pending.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        if found := [place for place in places if place[0] >= 0]:
            (end, self.stopped), self._held = min(found), ""
            return pending[:end]
        starts = (at for at in range(len(pending)) if self._begins_a_stop(pending[at:]))
        safe = next(starts, len(pending))
        self._held = pending[safe:]
        return pending[:safe]

    def flush(self) -> str:
        """The start of a stop that never completed."""
        return self._held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


def partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    index = text.find(stop[0], max(0, len(text) - len(stop)))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
