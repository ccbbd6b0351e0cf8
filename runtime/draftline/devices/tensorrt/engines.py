"""Gets each of a bundle's models an engine: the one in the store, or a new one."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from draftline.bundle.folder import Bundle
from draftline.bundle.gpu_format import FUSED, PORTABLE
from draftline.devices.settings import Settings
from draftline.devices.tensorrt.build_process import Build, run_in_child
from draftline.devices.tensorrt.builder import BuildTarget
from draftline.devices.tensorrt.profiles import choose_profiles
from draftline.devices.tensorrt.store import EngineKey, EngineStore
from draftline.errors import DeviceError, suggest
from draftline.system.whole_files import drop_cached_pages

GRAPH_VARIABLE = "DRAFTLINE_TENSORRT_GRAPH"

logger = logging.getLogger("draftline")


@dataclass(frozen=True)
class EngineFile:
    role: str
    graph: str
    key: EngineKey
    path: Path


class Engines:
    def __init__(self, bundle: Bundle, settings: Settings, target: BuildTarget) -> None:
        self._bundle = bundle
        self._settings = settings
        self._target = target
        self._store = EngineStore(settings.engine_cache)
        self._hashes_verified = False

    def graphs(self, role: str) -> list[str]:
        """Those that can serve, best first."""
        model, library = self._bundle.manifest.models[role], self._target.library
        # The fused graph's cache has the bundle's size, which would defeat a smaller max_context.
        whole_context = self._settings.context_of(model) == model.max_context
        usable = [FUSED, PORTABLE] if library.has_fused_layers and whole_context else [PORTABLE]
        choice = os.environ.get(GRAPH_VARIABLE)
        if choice and choice not in usable:
            raise DeviceError(
                f"{GRAPH_VARIABLE} can't be '{choice}' with {library.title} and this "
                f"max_context; {suggest(choice, usable)}"
            )
        return [choice] if choice else usable

    def obtain(self, role: str, graphs: Sequence[str]) -> EngineFile:
        """A stored engine of any of `graphs`, or else the first of them that builds."""
        files = [self._file(role, graph) for graph in graphs]
        if stored := self._stored(files):
            return stored
        with self._store.lock() as lock:
            if stored := self._stored(files):  # by the build that held the lock
                return stored
            if reason := next(filter(None, (self._store.why_missing(f.key) for f in files)), None):
                logger.warning("%s; rebuilding it", reason)
            for file in files[:-1]:
                try:
                    return self._build(file, lock)
                except DeviceError as error:
                    logger.warning("%s; trying the next graph", error)
            return self._build(files[-1], lock)

    def rebuild(self, file: EngineFile) -> None:
        with self._store.lock() as lock:
            self._build(file, lock)

    def discard(self, file: EngineFile) -> None:
        self._store.discard(file.key)

    def leave_page_cache(self) -> None:
        """A Jetson's GPU allocator can fail rather than reclaim the cached copies of files."""
        if self._target.shares_memory:
            weights = [
                self._bundle.folder / m.weights for m in self._bundle.manifest.models.values()
            ]
            for path in (*weights, *self._store.folder.glob("*.engine")):
                drop_cached_pages(path)

    def _stored(self, files: Sequence[EngineFile]) -> EngineFile | None:
        return next((file for file in files if self._store.holds(file.key)), None)

    def _build(self, file: EngineFile, lock: int) -> EngineFile:
        if not self._hashes_verified:  # the key takes the manifest's word for the files
            self._bundle.verify_hashes()
            self._hashes_verified = True
        logger.warning(
            "building the %s model's %s engine with %s, which can take minutes",
            *(file.role, file.graph, file.key.target),
        )
        timings = self._store.timings(file.key.target)
        self.leave_page_cache()
        with self._store.writing(file.key) as output:
            build = Build(self._target, self._bundle, file.role, file.graph, timings, output)
            run_in_child(build, lock)
        return file

    def _file(self, role: str, graph: str) -> EngineFile:
        manifest = self._bundle.manifest
        model = manifest.models[role]
        key = EngineKey(
            graph_sha256=manifest.files[model.graphs[graph].file].sha256,
            weights_sha256=manifest.files[model.weights].sha256,
            profiles=str([asdict(p) for p in choose_profiles(model, manifest.max_draft)]),
            target=self._target.description,
        )
        return EngineFile(role, graph, key, self._store.path(key))
