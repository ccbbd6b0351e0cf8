"""Refuses a GPU whose logits on the bundle's reference text are not the CPU's, bit for bit."""

import hashlib
from pathlib import Path

import numpy as np

from draftline.arrays import Floats
from draftline.backends.base import Backend, Segment
from draftline.backends.cpu.direct import run_text
from draftline.backends.gpu.cache_folder import CachedFile, short_digest
from draftline.backends.gpu_kernels.arguments import ATTENTION_SPAN
from draftline.backends.gpu_kernels.compiler import source_digest
from draftline.backends.reference_run import first_pages, sequence_logits, stacked
from draftline.bundle.folder import Bundle
from draftline.bundle.program import Program
from draftline.bundle.reference import Reference
from draftline.errors import DeviceError

# With a decoy row each, they reach the product of every kind.
PASS_WIDTHS = (1, 3, 7, 11, 31, 63, 127)
TEXT_LENGTH = ATTENTION_SPAN + 8
"""The reference text is repeated until attention has spans to join."""


def check_bits(
    backend: Backend, program: Program, bundle: Bundle, role: str, folder: Path | None
) -> None:
    """The CPU takes seconds, so a digest of its logits is cached."""
    model, files = bundle.manifest.models[role], bundle.manifest.files
    reference = Reference.read(bundle.folder / model.reference.file)
    length = TEXT_LENGTH if reference.states is None else len(reference.tokens)
    tokens = np.resize(reference.tokens, min(length, backend.max_context)).tolist()
    states = None if reference.states is None else reference.states[: len(tokens)]
    logits = text_logits(backend, tokens, states)

    inputs = [files[name].sha256 for name in sorted(model.files())]
    file = CachedFile(folder, f"{short_digest(*inputs, str(len(tokens)), source_digest())}.logits")
    if file.read() == _digest(logits):
        return
    expected, _ = run_text(program, tokens, states)
    if _digest(expected) != _digest(logits):
        raise DeviceError(
            f"the {role} model ({backend.description}) doesn't give the CPU's logits on the "
            f"bundle's reference text, and differs by up to {abs(expected - logits).max():.2g}; "
            "run 'draftline doctor --gpu-test' and report its output, and meanwhile use the CPU or "
            "export with --device tensorrt"
        )
    file.keep(_digest(expected))


def text_logits(backend: Backend, tokens: list[int], states: Floats | None = None) -> Floats:
    """Through trees of several widths, whose rows must move. A head's text is one pass."""
    if states is None:
        return sequence_logits(backend, tokens, decoys=True, widths=PASS_WIDTHS)
    whole = Segment.chain(first_pages(backend), 0, tokens, range(len(tokens)), states)
    return stacked(backend.forward([whole])[0])


def _digest(logits: Floats) -> bytes:
    return hashlib.sha256(logits.tobytes()).hexdigest().encode()
