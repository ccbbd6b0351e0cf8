"""Turns a failed write into one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from draftline.errors import TrainingError


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """On a full disk, torch and safetensors raise errors that may not name the cause."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise TrainingError(
            f"can't write {path}, most likely because its disk is full ({error}); the work "
            "saved before is kept, so make room and run the same command again"
        ) from error
