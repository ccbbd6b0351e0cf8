"""A model on ONNX Runtime's own fused operators: exact chains over a float32 cache."""

from collections.abc import Sequence

import numpy as np

from draftline.backends.base import Output, Segment
from draftline.backends.cpu.buffers import allocate
from draftline.backends.cpu.session import PREFILL_CHUNK, CpuSession
from draftline.backends.settings import Settings
from draftline.backends.slots import SlotBackend
from draftline.bundle.folder import Bundle
from draftline.bundle.stock_format import blank_positions


class StockBackend(SlotBackend):
    """It takes no trees: GroupQueryAttention sums a branch in storage order, which rounds unlike
    plain decoding."""

    cache_type = np.dtype(np.float32)
    prefill_chunk = PREFILL_CHUNK
    pads_passes = True
    """Whether passes that want logits are `padded`. The benchmark's baseline turns this off."""

    def __init__(self, bundle: Bundle, role: str, settings: Settings) -> None:
        model = bundle.manifest.models[role]
        self.description = f"cpu, stock operators, {settings.threads} threads"
        self.vocab_size = model.vocab_size
        self.max_context = settings.context_of(model)
        self.max_rows = model.max_rows(bundle.manifest.max_draft)
        self.page_count = settings.slots
        self.hidden_width = model.states_out
        self._session = session = CpuSession(bundle, role, "stock", settings.threads)
        if model.head and model.head.block:
            self.pads_passes = False  # the block's rows would see the padding
        capacity = blank_positions(model.head_dim) + self.max_context + 1  # + 1 for the padding
        shape = (1, model.kv_heads, capacity, model.head_dim)
        self._bindings = [session.new_binding() for _ in range(self.page_count)]
        for binding in self._bindings:
            cache = allocate((model.layers, 2, *shape), self.cache_type, huge_pages=False)
            for layer, (keys, values) in enumerate(cache):
                session.bind(binding, f"past_keys.{layer}", keys, f"present_keys.{layer}")
                session.bind(binding, f"past_values.{layer}", values, f"present_values.{layer}")

    def close(self) -> None:
        self._bindings.clear()
        self._session.close()

    def _run(self, slot: int, segment: Segment) -> Output:
        tokens, wanted = segment.tokens, segment.wanted
        if self.pads_passes or not wanted:
            tokens, wanted = padded(tokens), padded(wanted)
        rows, states = len(segment.tokens), segment.states
        with_padding = [] if states is None else [states, states[: len(tokens) - rows]]
        inputs = {"tokens": tokens, "length": [segment.start + len(tokens)], "wanted": wanted}
        logits, hidden = self._session.run(self._bindings[slot], inputs, with_padding)
        return Output(logits[: len(segment.wanted)], hidden[:rows])


def padded(rows: Sequence[int]) -> Sequence[int]:
    """Stock operators take rows in pairs, and round one that is left over differently."""
    return [*rows, rows[-1]] if len(rows) % 2 else rows
