"""The folder of built engines. Each has a record beside it, written last, with its checksum."""

import fcntl
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from draftline.bundle.checksums import describe_file
from draftline.devices.nvidia.cache_folder import cache_folder, short_digest
from draftline.errors import DeviceError
from draftline.system.whole_files import staged_file

logger = logging.getLogger("draftline")


@dataclass(frozen=True)
class EngineKey:
    """Everything that an engine depends on."""

    graph_sha256: str
    weights_sha256: str
    profiles: str
    target: str

    @property
    def family(self) -> str:
        """Shared by all the engines of one graph over one set of weights."""
        return short_digest(self.graph_sha256, self.weights_sha256)

    @property
    def name(self) -> str:
        return f"{self.family}-{short_digest(self.profiles, self.target)}"


class EngineStore:
    def __init__(self, folder: Path | None) -> None:
        self.folder = cache_folder(folder)

    def path(self, key: EngineKey) -> Path:
        return self.folder / f"{key.name}.engine"

    def timings(self, target: str) -> Path:
        return self.folder / f"{short_digest(target)}.timings"

    def holds(self, key: EngineKey) -> bool:
        """Whether the engine is there and whole. It writes nothing."""
        path = self.path(key)
        return path.is_file() and _read_record(path) == _record(key, path)

    def why_missing(self, key: EngineKey) -> str | None:
        """For an engine that isn't held: what is there instead, if anything."""
        if self.path(key).exists():
            return f"{self.path(key)} is damaged"
        for other in sorted(self.folder.glob(f"{key.family}-*.engine")):
            if built_for := _read_record(other).get("target"):
                other_sizes = " with other profiles" if built_for == key.target else ""
                return f"{other} is stale, as it was built by {built_for}{other_sizes}"
        return None

    @contextmanager
    def lock(self) -> Iterator[int]:
        """One for the whole folder, since two builds at once could exhaust a Jetson's memory."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            file = (self.folder / ".lock").open("a")
        except OSError as error:
            raise DeviceError(
                f"can't write engines to {self.folder}: {error.strerror}; "
                "name a writable folder with --engine-cache"
            ) from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.warning("waiting for another build in %s", self.folder)
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file.fileno()

    @contextmanager
    def writing(self, key: EngineKey) -> Iterator[Path]:
        """Yields the path for a new engine. Call it under the lock."""
        with staged_file(path := self.path(key)) as partial:
            yield partial
        write_atomically(_record_path(path), json.dumps(_record(key, path), indent=2).encode())

    def discard(self, key: EngineKey) -> None:
        with suppress(OSError):  # in a read-only folder it stays, and is refused at each load
            self.path(key).unlink()
            _record_path(self.path(key)).unlink()


def write_atomically(path: Path, content: Any) -> None:
    try:
        with staged_file(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise DeviceError(f"can't write {path}: {error.strerror}") from error


def _record(key: EngineKey, engine: Path) -> dict[str, Any]:
    file = describe_file(engine)
    return asdict(key) | {"bytes": file.bytes, "sha256": file.sha256}


def _record_path(engine: Path) -> Path:
    return engine.with_suffix(".json")


def _read_record(engine: Path) -> dict[str, Any]:
    try:
        record = json.loads(_record_path(engine).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
