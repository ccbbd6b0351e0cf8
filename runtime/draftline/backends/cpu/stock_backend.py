"""A model on ONNX Runtime's own fused operators: exact chains over a float32 cache."""

from collections.abc import Sequence

import numpy as np

from draftline.backends.base import Logits, require_chain
from draftline.backends.cpu.buffers import allocate
from draftline.backends.cpu.session import CpuSession
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.bundle.stock_format import blank_positions


class StockBackend(CpuSession):
    cache_type = np.dtype(np.float32)
    # GroupQueryAttention sums a branch in storage order, which rounds unlike plain decoding.
    supports_trees = False
    pads_passes = True
    """Whether passes are `padded`. The benchmark's baseline turns this off."""

    def __init__(self, bundle: Bundle, role: str, settings: Settings) -> None:
        super().__init__(bundle, role, settings, "stock")
        self.description = f"cpu, stock operators, {settings.threads} threads"
        model = self._model
        if model.head and model.head.block:
            self.pads_passes = False  # the block's rows would see the padding
        capacity = blank_positions(model.head_dim) + self.max_context + 1  # + 1 for the padding
        shape = (1, model.kv_heads, capacity, model.head_dim)
        for slot in range(self.slots):
            cache = allocate((model.layers, 2, *shape), self.cache_type, huge_pages=False)
            for layer, (keys, values) in enumerate(cache):
                self._bind(slot, f"past_keys.{layer}", keys, f"present_keys.{layer}")
                self._bind(slot, f"past_values.{layer}", values, f"present_values.{layer}")

    def prefill(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        self._run_chain(slot, start, padded(tokens), [])

    def verify(
        self,
        slot: int,
        start: int,
        tokens: Sequence[int],
        parents: Sequence[int],
        wanted: Sequence[int],
    ) -> Sequence[Logits]:
        require_chain(tokens, parents)
        if not self.pads_passes:
            return self._run_chain(slot, start, tokens, wanted)
        return self._run_chain(slot, start, padded(tokens), padded(wanted))[: len(wanted)]

    def keep(self, slot: int, start: int, path: Sequence[int]) -> None:
        """A chain's rows are already in place."""

    def _run_chain(
        self, slot: int, start: int, tokens: Sequence[int], wanted: Sequence[int]
    ) -> Sequence[Logits]:
        return self._run(
            slot, {"tokens": tokens, "length": [start + len(tokens)], "wanted": wanted}
        )


def padded(rows: Sequence[int]) -> Sequence[int]:
    """Stock operators take rows in pairs, and round one that is left over differently."""
    return [*rows, rows[-1]] if len(rows) % 2 else rows
