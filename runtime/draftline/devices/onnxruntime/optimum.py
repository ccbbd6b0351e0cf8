"""A model that came through Optimum: chains only, on a cache that each pass returns anew."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from draftline.arrays import Floats
from draftline.bundle.folder import Bundle
from draftline.bundle.manifest import GraphInfo
from draftline.bundle.weights_file import WeightsFile
from draftline.devices.base import Output, Segment
from draftline.devices.host_logits import HostLogits
from draftline.devices.onnxruntime.library import ort, reporting_failures
from draftline.devices.onnxruntime.session import PREFILL_CHUNK, copy_small_tensors, session_options
from draftline.devices.onnxruntime.stock import padded
from draftline.devices.settings import Settings
from draftline.devices.slots import SlotDevice

GRAPH = "optimum"
STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "wanted")
CACHE_PREFIX = "past_key_values."

Cache = list[Floats]
"""Each layer's keys and then its values, as [1, heads, positions, head_dim]."""


class OptimumSession:
    def __init__(
        self, path: Path, threads: int, mapped: tuple[GraphInfo, WeightsFile] | None = None
    ) -> None:
        options = session_options(threads)
        # Every pass has new shapes, so memory kept for the old ones would only pile up.
        options.enable_cpu_mem_arena = False
        with reporting_failures(f"load {path}"):
            self._copies = copy_small_tensors(*mapped, options) if mapped else []
            self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._shapes = {value.name: value.shape for value in self._session.get_inputs()}
        self._cache_names = [name for name in self._shapes if name.startswith(CACHE_PREFIX)]
        presents = (name.replace(CACHE_PREFIX, "present.") for name in self._cache_names)
        self._outputs = ["logits", *presents]

    def empty_cache(self) -> Cache:
        shapes = (self._shapes[name] for name in self._cache_names)
        return [np.zeros((1, heads, 0, size), np.float32) for _, heads, _, size in shapes]

    def run(
        self, cache: Cache, start: int, tokens: Sequence[int], wanted: Sequence[int] = ()
    ) -> tuple[Floats, Cache]:
        end = start + len(tokens)
        step = ([tokens], np.ones((1, end)), [range(start, end)], wanted)
        inputs = {
            name: np.array(values, np.int64)
            for name, values in zip(STEP_INPUTS, step, strict=True)
            if name in self._shapes
        }
        pasts = (np.ascontiguousarray(array[:, :, :start]) for array in cache)
        with reporting_failures("run a pass"):
            logits, *grown = self._session.run(
                self._outputs, inputs | dict(zip(self._cache_names, pasts, strict=True))
            )
        return logits, grown


class OptimumDevice(SlotDevice):
    hidden_width = 0

    def __init__(self, bundle: Bundle, role: str, settings: Settings) -> None:
        model = bundle.manifest.models[role]
        self._role = role
        self.description = f"cpu, Optimum's graph, {settings.threads} threads"
        self.vocab_size = model.vocab_size
        self.limits = settings.limits_in_turns(model, bundle.manifest.max_draft, PREFILL_CHUNK)
        self._weights, graph = WeightsFile(bundle.folder / model.weights), model.graphs[GRAPH]
        path = bundle.folder / graph.file
        self._session = OptimumSession(path, settings.threads, (graph, self._weights))
        self._caches = [self._session.empty_cache() for _ in range(self.limits.page_count)]

    def close(self) -> None:
        self._caches.clear()
        self._weights.close()
        self.__dict__.pop("_session", None)

    def _run(self, slot: int, segment: Segment) -> Output:
        tokens, start, wanted = segment.tokens, segment.start, padded(segment.wanted)
        # A learned table of positions ends with the context. No answer reaches its last row.
        if start + len(tokens) < self.limits.max_context:
            tokens = padded(tokens)
        self._weights.check()
        logits, self._caches[slot] = self._session.run(self._caches[slot], start, tokens, wanted)
        rows = [HostLogits(row, self._role) for row in logits[0, : len(segment.wanted)]]
        return Output(rows, np.empty((len(segment.tokens), 0), np.float32))
