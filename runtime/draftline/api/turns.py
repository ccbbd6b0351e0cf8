"""Shares one model between threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_PATIENCE_SECONDS = 1.0


class Turns:
    """A stream keeps the model between its rounds, since alternating would thrash the cache. One
    that isn't being read loses it, so an abandoned stream blocks nobody."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy = False
        self._holder: object | None = None
        self._holder_thread = 0
        self._held_until = 0.0

    @contextmanager
    def take(self, claimant: object | None) -> Iterator[None]:
        """A claimant of None takes the model just this once."""
        thread = threading.get_ident()
        with self._changed:
            while True:
                mine = self._holder in (None, claimant) or self._holder_thread == thread
                wait = 0.0 if mine else self._held_until - monotonic()
                if not self._busy and wait <= 0:
                    break
                self._changed.wait(None if self._busy else wait)
            self._busy, self._holder, self._holder_thread = True, claimant, thread
        try:
            yield
        finally:
            with self._changed:
                self._busy, self._held_until = False, monotonic() + _PATIENCE_SECONDS
                self._changed.notify_all()

    def give_up(self, claimant: object) -> None:
        with self._changed:
            if self._holder is claimant:
                self._holder = None
                self._changed.notify_all()
