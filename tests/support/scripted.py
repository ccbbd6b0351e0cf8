"""Models and drafters whose behaviour a test dictates, behind the real pipeline."""

import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from draftline.api.pipeline import Pipeline
from draftline.devices.base import Finished, Limits, Output
from draftline.devices.host_logits import HostLogits
from draftline.engine.engine import Engine
from draftline.planning.drafter import Session

END = 256
BYTE_VOCAB = 257


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class ScriptedDevice:
    """`model` maps a whole sequence to logits. The pages hold tokens, so a row that was wrongly
    kept, shared or dropped changes the result, as it would on a device.

    With a `page_size` it is paged, and otherwise it has a slot for each of `contexts`.
    """

    description = "scripted"
    hidden_width = 0

    def __init__(
        self,
        model,
        *,
        max_context=4096,
        max_rows=16,
        contexts=1,
        page_size=None,
        prefill_chunk=8,
        trees=True,
        cost=None,
    ):
        self.model = model
        self.vocab_size = len(model([0]))
        self.limits = Limits.in_turns(max_context, int(contexts), max_rows, prefill_chunk, trees)
        if page_size:
            pages = int(contexts * -(-max_context // page_size))
            paged = Limits.paged(max_context, pages, max_rows, prefill_chunk)
            self.limits = replace(paged, page_size=page_size, trees=trees)
        self.cost = cost or (lambda rows: 0.04 + 0.0005 * rows)
        self.clock = Clock()
        self.cache = [[None] * self.limits.page_size for _ in range(self.limits.page_count)]
        self.widths = []
        """The rows of each pass that wanted logits."""
        self.batches = []
        """The segments of every pass."""
        self.prefilled = 0

    def submit(self, segments):
        return Finished(self.forward(segments))

    def forward(self, segments):
        rows = sum(len(segment.tokens) for segment in segments)
        if any(segment.wanted for segment in segments):
            self.widths.append(rows)
        self.batches.append(len(segments))
        self.clock.now += self.cost(rows)
        for segment in segments:  # all write before any reads, as in a layer of attention
            self._check(segment)
            self._write(segment.pages, segment.start, segment.tokens)
            self.prefilled += 0 if segment.wanted else len(segment.tokens)
        return [self._output(segment) for segment in segments]

    def commit(self, pages, start, path):
        rows = self._read(pages, start + path[-1] + 1)[start:]
        self._write(pages, start, [rows[row] for row in path])

    def copy_page(self, source, to):
        assert self.limits.copies_pages
        self.cache[to] = list(self.cache[source])

    def close(self):
        pass

    def _check(self, segment):
        count = len(segment.tokens)
        most = self.limits.max_rows if segment.wanted else self.limits.prefill_chunk
        assert 0 < count == len(segment.parents)
        assert count <= (max(most, self.limits.prefill_chunk) if self.limits.copies_pages else most)
        assert self.limits.trees or segment.is_chain
        assert all(-1 <= parent < row for row, parent in enumerate(segment.parents))
        assert segment.start + count <= self.limits.max_context
        assert max(segment.tokens) < self.vocab_size

    def _output(self, segment):
        start, paths = segment.start, []
        text = self._read(segment.pages, start + len(segment.tokens))
        assert None not in text
        for token, parent in zip(text[start:], segment.parents, strict=True):
            paths.append([*(paths[parent] if parent >= 0 else text[:start]), token])
        rows = [np.array(self.model(paths[row]), np.float32) for row in segment.wanted]
        return Output([HostLogits(row, "target") for row in rows], np.empty((len(paths), 0)))

    def _read(self, pages, length):
        text = []
        for page in pages:
            text += self.cache[page][: length - len(text)]
        return text

    def _write(self, pages, start, tokens):
        for position, token in enumerate(tokens, start):
            self.cache[pages[position // self.limits.page_size]][
                position % self.limits.page_size
            ] = token


class ScriptedDrafter(Session):
    """Proposes the chain that `continuation(tokens)` gives."""

    name = "scripted"
    pool = None

    def __init__(self, continuation, confidence=0.9):
        self._continuation = continuation
        self._confidence = confidence

    def open(self, tokens, target):
        return self

    def frontier(self, tree):
        return [node for node in tree.open_nodes(self.name) if node is tree.root]

    def extend(self, tree, frontier):
        node = tree.root
        for token in self._continuation(tree.tokens)[: tree.max_depth]:
            tree.propose(node, self.name, {token: self._confidence})
            node = node.children[token]
        if node is tree.root:
            tree.propose(node, self.name, {})
        yield from ()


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
        encode_prompt=lambda ids, **_: list(ids),
        special_ids_in=lambda texts: frozenset(),
        encode=lambda text, **_: list(text.encode()),
        decode=lambda ids, **_: bytes(token for token in ids if token < END).decode(
            errors="replace"
        ),
        end_tokens={END},
        added_tokens=frozenset(),
        template=None,
    )
    return Pipeline(tokenizer, Engine(target, drafters, target.clock), {"target": target})


def held_texts(pipeline):
    """Each text that the target's pool says it has, which its pages must really hold."""
    engine, texts = pipeline._engine, []

    def visit(page, text):
        if page.keys:
            assert engine.target.cache[page.index][: len(page.keys)] == page.keys
        for child in page.children:
            visit(child, text + child.keys)
        if text and not page.children:
            texts.append(text)

    for root in engine.pool.tree.roots.values():
        visit(root, [])
    return texts
