"""Tells whether a file still holds the bytes that were exported.

SHA-256 takes about as long as the rest of a load, and several times that on a processor with no
instructions for it. So a load compares XXH3, which keeps up with memory.
"""

import hashlib
import logging
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from draftline.bundle.manifest import FileInfo
from draftline.system.machine import user_cache

# Part of the format. Each piece is hashed alone, so that threads can share a file.
_PIECE_BYTES = 1 << 23
_NO_CACHE = (OSError, RuntimeError)  # the second, for a user with no home folder

logger = logging.getLogger("draftline")


def describe_file(path: Path) -> FileInfo:
    digest, pieces = hashlib.sha256(), []
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
            pieces.append(_digest(piece))
    return FileInfo(path.stat().st_size, digest.hexdigest(), _joined(pieces))


def is_intact(path: Path, expected: FileInfo, threads: int) -> bool:
    """It reads every byte each time, since damage needn't change a file's date.

    Where a manifest has no XXH3, the first load that confirms the SHA-256 keeps one for the rest.
    """
    if expected.xxh3:
        return _xxh3(path, threads) == expected.xxh3
    if (known := _recalled(expected.sha256)) and _xxh3(path, threads) == known:
        return True
    found = describe_file(path)  # it may be the record that is damaged
    if found.sha256 != expected.sha256:
        return False
    try:
        _record(found.sha256).parent.mkdir(parents=True, exist_ok=True)
        _record(found.sha256).write_text(str(found.xxh3))
    except _NO_CACHE as error:
        logger.warning(
            "each load checks %s the slow way, since the cache can't be written (%s); "
            "export the bundle again, or set XDG_CACHE_HOME",
            *(path, error),
        )
    return True


def _recalled(sha256: str) -> str | None:
    try:
        return _record(sha256).read_text(errors="replace")
    except _NO_CACHE:
        return None


def _record(sha256: str) -> Path:
    return user_cache() / "checksums" / sha256


def _xxh3(path: Path, threads: int) -> str:
    size = path.stat().st_size
    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:

        def digest(start: int) -> bytes:
            length = min(_PIECE_BYTES, size - start)
            with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as piece:
                return _digest(piece)

        return _joined(list(pool.map(digest, range(0, size, _PIECE_BYTES))))


def _joined(pieces: list[bytes]) -> str:
    return _digest(b"".join(pieces)).hex()


def _digest(content: bytes | mmap.mmap) -> bytes:
    from xxhash import xxh3_128_digest  # `make gpu-test` opens no bundle, and installs nothing

    return xxh3_128_digest(content)
