"""The folder for what a device compiles or measures. Anything in it can be made again."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from draftline.system.machine import user_cache
from draftline.system.whole_files import staged_file

logger = logging.getLogger("draftline")


def cache_folder(chosen: Path | None) -> Path:
    """The default is outside the bundle, which may be read-only."""
    return chosen.expanduser() if chosen else user_cache() / "engines"


def short_digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


class CachedFile:
    """A small file with its checksum beside it. Processes that race write the same content."""

    def __init__(self, folder: Path | None, name: str) -> None:
        self.path = cache_folder(folder) / name
        self._checksum = self.path.with_name(f"{name}.sha256")

    def read(self) -> bytes | None:
        """None where it is missing or damaged."""
        try:
            content = self.path.read_bytes()
            if self._checksum.read_bytes() == self._line(content):
                return content
        except OSError:
            return None
        logger.warning("%s is damaged; making it again", self.path)
        return None

    def write(self, content: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path, data in ((self.path, content), (self._checksum, self._line(content))):
            with staged_file(path, f"{uuid4().hex}.") as partial:
                partial.write_bytes(data)

    def keep(self, content: bytes) -> None:
        """`write`, for a load that can go on without it."""
        try:
            self.write(content)
        except OSError as error:
            logger.warning(
                "can't write %s (%s), so each load will make it again; name a writable folder "
                "with --engine-cache",
                *(self.path, error.strerror),
            )

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _line(self, content: bytes) -> bytes:
        return f"{hashlib.sha256(content).hexdigest()}  {self.path.name}\n".encode()
