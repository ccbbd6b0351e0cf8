"""Tries grammars in another process. Some schemas overflow llguidance's stack, such as a long
chain of references, which would end the program. Some patterns take minutes to compile."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from draftline.errors import OptionError, needs_extra

SECONDS = 10
MOST_AT_ONCE = 4
_MOST_VERDICTS = 2**15
_PROGRAM = Path(__file__).with_name("trial_process.py")

_places = threading.BoundedSemaphore(MOST_AT_ONCE)
_spent: ContextVar[list[float]] = ContextVar("spent")
"""The seconds that each trial under the current limit took."""
_verdicts: OrderedDict[bytes, bool] = OrderedDict()
"""By the grammar's digest, and only of trials that finished."""
_verdicts_lock = threading.Lock()


@contextmanager
def one_limit() -> Iterator[None]:
    """The trials inside share `SECONDS`."""
    token = _spent.set(_spent.get([]))
    try:
        yield
    finally:
        _spent.reset(token)


def compiles_safely(lark: str) -> bool:
    """An ordinary error counts as safe: compiling the grammar again will report it."""
    return verdicts([lark]) is not None


def verdicts(grammars: Sequence[str]) -> list[bool] | None:
    """Whether each compiles, from one trial. None if together they are past its limits."""
    digests = [hashlib.sha256(g.encode(errors="surrogatepass")).digest() for g in grammars]
    with _verdicts_lock:
        known = {digest: _verdicts[digest] for digest in digests if digest in _verdicts}
    new = {d: grammar for d, grammar in zip(digests, grammars, strict=True) if d not in known}
    if new:
        if (found := _run([*new.values()])) is None:
            return None
        known.update(zip(new, found, strict=True))
    with _verdicts_lock:
        for digest, verdict in known.items():
            _verdicts[digest] = verdict
            _verdicts.move_to_end(digest)
        while len(_verdicts) > _MOST_VERDICTS:
            _verdicts.popitem(last=False)
    return [known[digest] for digest in digests]


def _run(grammars: list[str]) -> list[bool] | None:
    with needs_extra("serve"):
        import llguidance  # noqa: F401

    spent = _spent.get([])
    with _places:  # the wait for one isn't the grammar's fault, so it isn't counted
        began = time.monotonic()
        try:
            trial = subprocess.run(
                # By its path, which spares it the package's imports.
                [sys.executable, _PROGRAM, str(os.getpid()), str(SECONDS)],
                input=json.dumps(grammars).encode(),
                capture_output=True,
                timeout=SECONDS - sum(spent),
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            return None
        finally:
            spent.append(time.monotonic() - began)
    if trial.returncode == 1:  # Python's own failure, which isn't the grammar's
        trial.check_returncode()
    if sys.platform != "win32" and -trial.returncode in (signal.SIGKILL, signal.SIGTERM):
        raise OptionError(
            "the process that was compiling the schema was killed, perhaps because the machine "
            "is short of memory; send the request again"
        )
    return None if trial.returncode else [bool(each) for each in json.loads(trial.stdout)]
