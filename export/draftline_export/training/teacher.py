"""The target in torch. It writes answers in batches, and records what a drafter learns from."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from draftline.arrays import Floats
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.models.network import Architecture
from draftline_export.training.compute import Array, Compute
from draftline_export.training.corpus import LABELS, TaughtAnswer, recorded_taps
from draftline_export.training.operators import TorchOperators
from draftline_export.training.parameters import load_weights

_PREFILL_TOKENS = 2048
# Moving the cache costs about as much as a step, so ended answers leave it in groups.
_ENDED_SHARE = 0.15


class Teacher:
    def __init__(self, model: Architecture, checkpoint: Checkpoint, compute: Compute) -> None:
        self.model = model
        self.compute = compute
        self.weights = load_weights(model, checkpoint, compute)

    @property
    def bytes_per_token(self) -> int:
        """While its answer is being written."""
        model, attention = self.model, self.model.attentions[0]
        cache = 2 * len(model.blocks) * attention.kv_heads * attention.head_dim
        states = len(recorded_taps(model)) * model.embedding.inputs
        return int((cache + 2 * states) * self.compute.dtype.itemsize)

    def logits(self, tokens: list[int]) -> Floats:
        batch = _Batch(self, [tokens], 0)
        logits: Floats = batch.run(batch.tokens, ...)[0].float().cpu().numpy()
        return logits

    def answer(
        self,
        prompts: Sequence[list[int]],
        max_tokens: int,
        end_tokens: Collection[int],
        temperature: float,
        should_stop: Callable[[], bool],
    ) -> list[TaughtAnswer]:
        """Answers that `should_stop` cuts short are still good to learn from."""
        batch = _Batch(self, prompts, max_tokens)
        ends = torch.tensor(list(end_tokens), device=self.compute.device)
        chunks = batch.tokens[:, : batch.prompt_end].split(_PREFILL_TOKENS // len(prompts) + 1, 1)
        for chunk in chunks[:-1]:
            batch.run(chunk, (slice(0), -1))
            if should_stop():
                return []
        tokens = chunks[-1]
        for _ in range(max_tokens):
            scores, ids = batch.label(batch.run(tokens, (slice(None), -1)))
            if temperature:
                ids = ids.gather(1, torch.multinomial((scores / temperature).softmax(-1), 1))
            tokens = ids[:, :1][batch.end(torch.isin(ids[:, 0], ends))]
            if not len(tokens) or should_stop():
                break
        return batch.answers()


class _Batch:
    """Prompts are padded on the left, so that every answer's next token has the same column."""

    def __init__(self, teacher: Teacher, prompts: Sequence[list[int]], max_tokens: int) -> None:
        self._teacher = teacher
        model, device = teacher.model, teacher.compute.device
        attention, self._taps = model.attentions[0], recorded_taps(model)
        self.prompt_end = max(map(len, prompts))
        shape = (len(prompts), self.prompt_end + max_tokens)

        def zeros(*size: int, dtype: Array) -> Array:
            return torch.zeros(size, dtype=dtype, device=device)

        padded = pad_sequence([torch.tensor(p) for p in prompts], True, padding_side="left")
        self.tokens = zeros(*shape, dtype=torch.long)
        self.tokens[:, : self.prompt_end] = padded
        self._states = zeros(*shape, len(self._taps) * model.embedding.inputs, dtype=torch.bfloat16)
        self._ids = zeros(*shape, min(LABELS, model.head.outputs), dtype=torch.int32)
        self._logprobs = zeros(*self._ids.shape, dtype=torch.float16)
        self._begins = self.prompt_end - torch.tensor(list(map(len, prompts)), device=device)
        self._ends = zeros(len(prompts), dtype=torch.long)
        self._rows = torch.arange(len(prompts), device=device)
        """Those in the cache."""
        self._writing = torch.ones_like(self._rows, dtype=torch.bool)
        plane = (2, shape[0], attention.kv_heads, shape[1], attention.head_dim)
        self._cache = [zeros(*plane, dtype=teacher.compute.dtype) for _ in model.blocks]
        self._length = 0

    def run(self, tokens: Array, wanted: Array) -> Array:
        teacher, start, end = self._teacher, self._length, self._length + tokens.shape[1]
        columns = torch.arange(end, device=tokens.device)
        positions = columns - self._begins[self._rows, None]
        own = columns[start:, None]
        # Padding sees itself, since a row that sees nothing is NaN.
        visible = (columns < own) & (positions[:, None] >= 0) | (columns == own)

        def memory(layer: int, keys: Array, values: Array) -> tuple[Array, Array]:
            cache = self._cache[layer][:, :, :, :end]
            cache[0, :, :, start:], cache[1, :, :, start:] = keys, values
            return cache[0], cache[1]

        ops = TorchOperators(
            teacher.weights,
            teacher.compute.dtype,
            tokens,
            positions[:, start:],
            visible,
            key_positions=positions,
            memory=memory,
            wanted=wanted,
        )
        logits = teacher.model.logits(ops)
        self.tokens[self._rows, start:end] = tokens.clone()
        states = torch.cat([ops.residuals[tap] for tap in self._taps], -1)
        self._states[self._rows, start:end] = states.bfloat16()
        self._ends[self._rows[self._writing]] = self._length = end
        return logits

    def label(self, logits: Array) -> tuple[Array, Array]:
        logprobs, ids = logits.float().log_softmax(-1).topk(self._ids.shape[-1])
        self._logprobs[self._rows, self._length - 1] = logprobs.half()
        self._ids[self._rows, self._length - 1] = ids.int()
        return logprobs, ids

    def end(self, ended: Array) -> Array:
        """Returns which of the rows stay in the cache."""
        self._writing = staying = self._writing & ~ended
        if staying.float().mean() > 1 - _ENDED_SHARE:
            return slice(None)
        self._rows, self._writing = self._rows[staying], staying[staying]
        for layer, cache in enumerate(self._cache):
            self._cache[layer] = cache[:, staying]
        return staying

    def answers(self) -> list[TaughtAnswer]:
        records = [part.cpu() for part in (self.tokens, self._states, self._ids, self._logprobs)]
        spans = zip(self._begins.tolist(), self._ends.tolist(), strict=True)
        return [
            TaughtAnswer(self.prompt_end - begin, *(part[row, begin:end] for part in records))
            for row, (begin, end) in enumerate(spans)
        ]
