"""Tries a grammar in another process. Some schemas overflow llguidance's stack, such as
a long chain of references, and that would end the program."""

import subprocess
import sys
import threading
from functools import lru_cache

SECONDS = 10
_MEMORY_BYTES = 2**30
# A quarter of what a program's own threads have, as a margin.
_STACK_BYTES = 2 * 2**20


@lru_cache(maxsize=32)
def compiles_safely(lark: str) -> bool:
    """An ordinary error counts as safe: compiling the grammar again will report it."""
    try:
        trial = subprocess.run(
            [sys.executable, __file__],  # by its path, which spares it the package's imports
            input=lark.encode(),
            capture_output=True,
            timeout=SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return False
    if trial.returncode == 1:  # Python's own failure, which isn't the grammar's
        trial.check_returncode()
    return trial.returncode == 0


def _compile_standard_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    lark = sys.stdin.buffer.read().decode()
    if sys.platform == "linux":  # elsewhere, only the time is bounded
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: LLMatcher(LLTokenizer("byte"), lark, log_level=0).compute_bitmask()
    ).start()


if __name__ == "__main__":
    _compile_standard_input()
