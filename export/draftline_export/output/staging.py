"""Writes a bundle beside its place, and moves it there only when it is whole."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from draftline.bundle.folder import read_manifest
from draftline.bundle.manifest import MANIFEST_NAME
from draftline.errors import BundleError, ExportError
from draftline.system.whole_files import flush

_HERE, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `output` if the block succeeds."""
    output = output.expanduser().resolve()
    _check_replaceable(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    staging, previous, lock_file = (
        output.with_name(f".{output.name}.{suffix}") for suffix in ("partial", "previous", "lock")
    )
    try:
        lock = FileLock(lock_file).acquire(timeout=0)
    except Timeout as error:
        raise ExportError(
            f"another export or training is writing {output}; wait for it to end"
        ) from error
    with lock:
        _settle(output, staging, previous)  # after an export that was killed
        try:
            staging.mkdir()
            yield staging
            for path in staging.iterdir():
                flush(path)
            _check_replaceable(output)
            if not _exchange(staging, output):
                if output.exists():
                    output.rename(previous)
                staging.rename(output)
        finally:
            _settle(output, staging, previous)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, so that a reader never finds none. Only Linux can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = (_HERE, os.fsencode(first), _HERE, os.fsencode(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def _settle(output: Path, staging: Path, previous: Path) -> None:
    if previous.exists() and not output.exists():
        previous.rename(output)
    for leftover in (staging, previous):
        if leftover.exists():
            shutil.rmtree(leftover)


def _check_replaceable(output: Path) -> None:
    """Only an empty folder, or a bundle with nothing added, may be replaced."""
    if not output.exists():
        return
    if not output.is_dir():
        raise ExportError(f"{output} is a file; choose a folder for the bundle")
    if output.is_mount():
        raise ExportError(f"{output} is a mount point; choose a folder inside it")
    try:
        owned = {MANIFEST_NAME, *read_manifest(output).files}
    except BundleError:
        owned = set()
    if foreign := sorted(path.name for path in output.iterdir() if path.name not in owned):
        raise ExportError(
            f"{output} holds '{foreign[0]}', which is not part of a bundle; "
            "choose another folder, or move that out"
        )
