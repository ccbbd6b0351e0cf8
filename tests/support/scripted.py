"""Models and drafters whose behaviour a test dictates, behind the real pipeline."""

import zlib
from types import SimpleNamespace

import numpy as np

from draftline.api.pipeline import Pipeline
from draftline.backends.host_logits import HostLogits
from draftline.cache.cached_model import CachedModel
from draftline.engine.decoder import Decoder

END = 256
BYTE_VOCAB = 257


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class ScriptedBackend:
    """`model` maps a whole sequence to logits. The cache holds tokens, so a row that was wrongly
    kept or dropped changes the result, as it would on a device."""

    description = "scripted"
    prefill_chunk = 8

    def __init__(self, model, *, max_context=4096, max_rows=16, slots=1, trees=True, cost=None):
        self.model = model
        self.vocab_size = len(model([0]))
        self.max_context, self.max_rows, self.slots = max_context, max_rows, slots
        self.supports_trees = trees
        self.cost = cost or (lambda rows: 0.04 + 0.0005 * rows)
        self.clock = Clock()
        self.cache = [[] for _ in range(slots)]
        self.widths = []
        self.prefilled = 0

    def prefill(self, slot, start, tokens):
        assert 0 < len(tokens) <= self.prefill_chunk
        self._write(slot, start, tokens)
        self.prefilled += len(tokens)

    def verify(self, slot, start, tokens, parents, wanted):
        assert 0 < len(tokens) == len(parents) <= self.max_rows
        assert self.supports_trees or list(parents) == list(range(-1, len(tokens) - 1))
        self._write(slot, start, tokens)
        self.widths.append(len(tokens))
        paths = []
        for row, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            assert -1 <= parent < row
            paths.append([*(paths[parent] if parent >= 0 else self.cache[slot][:start]), token])
        return [
            HostLogits(np.array(self.model(paths[row]), np.float32), "target") for row in wanted
        ]

    def keep(self, slot, start, path):
        cache = self.cache[slot]
        cache[start:] = [cache[start + row] for row in path]

    def close(self):
        pass

    def _write(self, slot, start, tokens):
        assert start <= len(self.cache[slot])
        assert start + len(tokens) <= self.max_context
        assert max(tokens) < self.vocab_size
        self.cache[slot][start:] = tokens
        self.clock.now += self.cost(len(tokens))


class ScriptedDrafter:
    """Proposes the chain that `continuation(tokens)` gives."""

    name = "scripted"

    def __init__(self, continuation, confidence=0.9):
        self._continuation = continuation
        self._confidence = confidence

    def prefill(self, tokens):
        yield

    def frontier(self, tree):
        return [node for node in tree.open_nodes(self.name) if node is tree.root]

    def extend(self, tree, frontier):
        node = tree.root
        for token in self._continuation(tree.tokens)[: tree.max_depth]:
            tree.propose(node, self.name, {token: self._confidence})
            node = node.children[token]
        if node is tree.root:
            tree.propose(node, self.name, {})


def right_for(count, sequence, vocab_size=BYTE_VOCAB):
    """A drafter that follows `sequence` for `count` tokens of each round, and is then wrong."""

    def continuation(tokens):
        truth = [*sequence[len(tokens) : len(tokens) + 16], *[0] * 16]
        return truth[:count] + [(token + 1) % vocab_size for token in truth[count:]]

    return ScriptedDrafter(continuation)


def reciting(sequence):
    """A model that writes `sequence` after any prefix of it, and "?" after anything else."""

    def model(tokens):
        on_script = len(tokens) < len(sequence) and tokens == sequence[: len(tokens)]
        logits = np.zeros(BYTE_VOCAB)
        logits[sequence[len(tokens)] if on_script else ord("?")] = 30
        return logits

    return model


def chaotic(vocab_size=32, seed=0, spread=2.0):
    """A model whose logits depend on every earlier token."""

    def model(tokens):
        digest = zlib.crc32(np.array(tokens).tobytes())
        return spread * np.random.default_rng([seed, digest]).standard_normal(vocab_size)

    return model


def blend(first, second, share):
    return lambda tokens: first(tokens) + share * second(tokens)


def byte_pipeline(target, drafters=()):
    """Each token below 256 is a byte of UTF-8, and prompts are token ids."""
    tokenizer = SimpleNamespace(
        encode_prompt=list,
        decode=lambda ids: bytes(token for token in ids if token < END).decode(errors="replace"),
        end_tokens={END},
    )
    decoder = Decoder(CachedModel(target), drafters, target.clock)
    return Pipeline(tokenizer, decoder, {"target": target})
