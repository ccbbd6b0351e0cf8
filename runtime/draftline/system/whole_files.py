"""Writes a file so that a reader finds all of it or none, even after a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged_file(output: Path, tag: str = "") -> Iterator[Path]:
    """Yields a path, whose file replaces `output` if the block succeeds.

    The next writer replaces what a killed one left. Writers that may race each give a `tag`.
    """
    partial = output.with_name(f"{output.name}.{tag}partial")
    try:
        yield partial
        flush(partial)
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("r+b" if os.name == "nt" else "rb") as file:  # Windows syncs only a writer
        os.fsync(file.fileno())


def drop_cached_pages(path: Path) -> None:
    """Asks Linux to give up the memory that holds a copy of the file."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
