"""A model that came through Optimum: chains only, on a cache that each pass returns anew."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Output, Segment
from draftline.backends.cpu.mapped_weights import MappedWeights
from draftline.backends.cpu.session import PREFILL_CHUNK, session_options
from draftline.backends.cpu.stock_backend import padded
from draftline.backends.host_logits import HostLogits
from draftline.backends.onnx_runtime import ort, reporting_failures
from draftline.backends.settings import Settings
from draftline.backends.slots import SlotBackend
from draftline.bundle.folder import Bundle

GRAPH = "optimum"
STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "wanted")
CACHE_PREFIX = "past_key_values."

Cache = list[Floats]
"""Each layer's keys and then its values, as [1, heads, positions, head_dim]."""


class OptimumSession:
    def __init__(self, path: Path, threads: int, weights: MappedWeights | None = None) -> None:
        options = session_options(threads)
        # Every pass has new shapes, so memory kept for the old ones would only pile up.
        options.enable_cpu_mem_arena = False
        with reporting_failures(f"load {path}"):
            if weights:
                weights.copy_small_tensors(path, options)
            self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._shapes = {value.name: value.shape for value in self._session.get_inputs()}
        self._cache_names = [name for name in self._shapes if name.startswith(CACHE_PREFIX)]
        self._outputs = [
            "logits",
            *(n.replace(CACHE_PREFIX, "present.") for n in self._cache_names),
        ]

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


class OptimumBackend(SlotBackend):
    # Three float32 copies exist during a pass: the slot's, the part that is kept, and the result.
    cache_type = np.dtype((np.float32, 3))
    prefill_chunk = PREFILL_CHUNK
    hidden_width = 0

    def __init__(self, bundle: Bundle, role: str, settings: Settings) -> None:
        model = bundle.manifest.models[role]
        self._role = role
        self.description = f"cpu, Optimum's graph, {settings.threads} threads"
        self.vocab_size = model.vocab_size
        self.max_context = settings.context_of(model)
        self.max_rows = bundle.manifest.max_draft + 1
        self.page_count = settings.slots
        self._weights = MappedWeights(bundle.folder / model.weights)
        self._session = OptimumSession(
            bundle.folder / model.graphs[GRAPH].file, settings.threads, self._weights
        )
        self._caches = [self._session.empty_cache() for _ in range(self.page_count)]

    def close(self) -> None:
        self._caches.clear()
        self._weights.close()
        self.__dict__.pop("_session", None)

    def _run(self, slot: int, segment: Segment) -> Output:
        tokens, start, wanted = segment.tokens, segment.start, padded(segment.wanted)
        # A learned table of positions ends with the context. No answer reaches its last row.
        if start + len(tokens) < self.max_context:
            tokens = padded(tokens)
        self._weights.check()
        logits, self._caches[slot] = self._session.run(self._caches[slot], start, tokens, wanted)
        rows = [HostLogits(row, self._role) for row in logits[0, : len(segment.wanted)]]
        return Output(rows, np.empty((len(segment.tokens), 0), np.float32))
