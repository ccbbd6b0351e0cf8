"""A model on Draftline's own operators: exact chains, trees and batches over a paged cache."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.backends.base import Output, Segment
from draftline.backends.cpu.buffers import allocate
from draftline.backends.cpu.library import load_library
from draftline.backends.cpu.packing import pack_matrices
from draftline.backends.cpu.session import PREFILL_CHUNK, CpuSession
from draftline.backends.history import history_words
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.bundle.kernel_format import (
    MATRIX_TABLE_KEY,
    PAGE,
    RECURRENT_INPUTS,
    ROTATIONS_KEY,
    cache_inputs,
)
from draftline.bundle.rotation import kernel_tables


class KernelBackend:
    cache_type = np.dtype(np.float16)
    is_paged = supports_trees = True
    page_size = PAGE
    prefill_chunk = PREFILL_CHUNK

    def __init__(self, bundle: Bundle, role: str, settings: Settings) -> None:
        library, model = load_library(), bundle.manifest.models[role]
        self.description = f"cpu, {library.selected} kernels, {settings.threads} threads"
        self.vocab_size = model.vocab_size
        self.max_context = settings.context_of(model, on_kernels=True)
        self.max_rows = model.max_rows(bundle.manifest.max_draft)
        self.page_count = settings.pages_of(model)
        self.hidden_width = model.states_out
        library.expect_threads(settings.threads)
        self._session = session = CpuSession(
            bundle, role, "kernels", settings.threads, library.path
        )

        table = session.metadata[MATRIX_TABLE_KEY]
        matrices = pack_matrices(library, bundle.folder / model.weights, table, settings.threads)
        self._binding = session.new_binding()
        self._caches: list[tuple[NDArray[np.float16], NDArray[np.float16]]] = []
        bound: dict[str, NDArray[Any]] = dict(matrices)
        for group, cache in enumerate(model.caches):
            heads, pages, dim = (cache.layers, cache.kv_heads), self.page_count, cache.head_dim
            keys = allocate((*heads, pages, dim, PAGE), self.cache_type, huge_pages=False)
            values = allocate((*heads, pages, PAGE, dim), self.cache_type, huge_pages=False)
            self._caches.append((keys, values))
            bound |= zip(cache_inputs(group), (keys, values.reshape(*heads, -1, dim)), strict=True)
        self.recurrent_slots = slots = settings.recurrent_slots_of(model)
        shapes = ((slots, model.state_size), (slots, self.max_rows, model.log_size))
        for name, shape in zip(RECURRENT_INPUTS[1:], shapes, strict=True):
            bound[name] = allocate(shape, np.dtype(np.float32), huge_pages=True)
        for rotation in json.loads(session.metadata.get(ROTATIONS_KEY, "[]")):
            bound |= zip(rotation["inputs"], kernel_tables(rotation, self.max_context), strict=True)
        graph_inputs = model.graphs["kernels"].inputs
        # Format 1 has no layout. Its operators get one through `parents`, and don't read `past`.
        self._layout_name = "parents" if "past" in graph_inputs else "layout"
        self._narrows = "kept" in graph_inputs and not self.hidden_width
        for name, array in {**bound, "past": np.zeros(1, np.int32)}.items():
            session.bind(self._binding, name, array)

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        tokens: list[int] = []
        wanted: list[int] = []
        layout, shares = [len(segments)], []
        for segment in segments:
            first_row, first_wanted = len(tokens), len(wanted)
            tokens += segment.tokens
            wanted += [first_row + row for row in segment.wanted]
            shares.append((slice(first_wanted, len(wanted)), slice(first_row, len(tokens))))
            pages = segment.pages[: -(-(segment.start + len(segment.tokens)) // PAGE)]
            layout += [len(segment.tokens), segment.start, len(pages), *segment.parents, *pages]
        states = [segment.states for segment in segments if segment.states is not None]
        # The `kept` rows are those that finish the last block, and `wanted` counts among them.
        kept, among_kept = (
            (wanted, range(len(wanted))) if self._narrows else (range(len(tokens)), wanted)
        )
        inputs = {"tokens": tokens, "kept": kept, "wanted": among_kept, self._layout_name: layout}
        if self.recurrent_slots:
            inputs[RECURRENT_INPUTS[0]] = history_words(segments)
        logits, hidden = self._session.run(self._binding, inputs, states)
        return [Output(logits[results], hidden[rows]) for results, rows in shares]

    def commit(self, pages: Sequence[int], start: int, path: Sequence[int]) -> None:
        for depth, row in enumerate(path):
            if row != depth:
                to, to_place = pages[(start + depth) // PAGE], (start + depth) % PAGE
                source, place = pages[(start + row) // PAGE], (start + row) % PAGE
                for keys, values in self._caches:
                    values[:, :, to, to_place] = values[:, :, source, place].copy()
                    keys[:, :, to, :, to_place] = keys[:, :, source, :, place].copy()

    def copy_page(self, source: int, to: int) -> None:
        for keys_or_values in chain(*self._caches):
            for layer in keys_or_values:  # numpy copies through a buffer, which this keeps small
                layer[:, to] = layer[:, source]

    def close(self) -> None:
        self._binding = None
        self._session.close()
        self._caches = []
