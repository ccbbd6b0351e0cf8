"""A model on Draftline's own operators: exact chains and trees over a float16 cache."""

from collections.abc import Sequence

import numpy as np

from draftline.backends.base import Logits
from draftline.backends.cpu.buffers import allocate
from draftline.backends.cpu.library import load_library
from draftline.backends.cpu.packing import pack_matrices
from draftline.backends.cpu.session import CpuSession
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.bundle.kernel_format import KEY_BLOCK, MATRIX_TABLE_KEY


class KernelBackend(CpuSession):
    cache_type = np.dtype(np.float16)
    supports_trees = True

    def __init__(self, bundle: Bundle, role: str, settings: Settings) -> None:
        library = load_library()
        super().__init__(bundle, role, settings, "kernels", library.path)
        self.description = f"cpu, {library.selected} kernels, {settings.threads} threads"
        model = self._model
        table = self._session.get_modelmeta().custom_metadata_map[MATRIX_TABLE_KEY]
        matrices = pack_matrices(library, bundle.folder / model.weights, table, settings.threads)
        self.streamed_bytes = sum(matrix.size for matrix in matrices.values())

        blocks = -(-self.max_context // KEY_BLOCK)
        heads = (model.layers, model.kv_heads)
        shapes = (
            (*heads, blocks, model.head_dim, KEY_BLOCK),
            (*heads, blocks * KEY_BLOCK, model.head_dim),
        )
        self._caches = [
            [allocate(shape, self.cache_type, huge_pages=False) for shape in shapes]
            for _ in range(self.slots)
        ]
        for slot, (keys, values) in enumerate(self._caches):
            for name, array in {**matrices, "keys": keys, "values": values}.items():
                self._bind(slot, name, array)

    def prefill(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        self.verify(slot, start, tokens, range(-1, len(tokens) - 1), [])

    def verify(
        self,
        slot: int,
        start: int,
        tokens: Sequence[int],
        parents: Sequence[int],
        wanted: Sequence[int],
    ) -> Sequence[Logits]:
        inputs = {"tokens": tokens, "parents": parents, "past": [start], "wanted": wanted}
        return self._run(slot, inputs)

    def keep(self, slot: int, start: int, path: Sequence[int]) -> None:
        keys, values = self._caches[slot]
        for depth, row in enumerate(path):
            if row != depth:
                to, source = start + depth, start + row
                values[:, :, to] = values[:, :, source]
                moved = keys[:, :, source // KEY_BLOCK, :, source % KEY_BLOCK].copy()
                keys[:, :, to // KEY_BLOCK, :, to % KEY_BLOCK] = moved

    def close(self) -> None:
        super().close()
        self._caches.clear()
