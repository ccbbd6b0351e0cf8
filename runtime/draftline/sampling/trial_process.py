"""The program that `trial` runs. It reads a JSON list of grammars, and prints which compile.

Its arguments are its parent's process id and its limit in seconds.
"""

import ctypes
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

_MEMORY_BYTES = 2**30
# A quarter of what a program's own threads have, as a margin.
_STACK_BYTES = 2 * 2**20
_PR_SET_PDEATHSIG = 1


def _limit_itself(parent: int, seconds: float) -> None:
    """The kernel ends it, since no Python code runs while llguidance holds the interpreter."""
    if sys.platform != "win32":  # for when the parent is no longer there to keep the time
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            sys.exit("the parent ended before the trial began")


def _verdicts(grammars: list[str]) -> list[bool]:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")

    def compiles(grammar: str) -> bool:
        try:
            matcher = LLMatcher(tokenizer, grammar, log_level=0)
        except UnicodeError:
            return False
        matcher.compute_bitmask()
        return not matcher.is_error()

    return [*map(compiles, grammars)]


if __name__ == "__main__":
    _limit_itself(int(sys.argv[1]), float(sys.argv[2]))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(_verdicts, json.load(sys.stdin)).result()))
