"""The interface of a training method, and the loss that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch.nn import functional

from draftline_export.checkpoints.sources import Source
from draftline_export.routes.head import Target
from draftline_export.training.compute import Array, Compute
from draftline_export.training.corpus import Batch, Corpus

# A drafter is right when it names the target's choice, so labels lean toward the likeliest.
LABEL_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Materials:
    target: Target
    draft: Source | None
    corpus: Corpus
    compute: Compute


class Method(Protocol):
    writing_share: float
    """Of the job's time, for the target to write answers in."""
    batch_tokens: int
    matrix_rate: float
    """Muon's learning rate, for the matrices."""
    vector_rate: float
    """Adam's, for gains and biases."""

    def __init__(self, materials: Materials) -> None: ...

    @property
    def trained(self) -> Mapping[str, Array]: ...

    def loss(self, batch: Batch) -> Array: ...

    def save(self, folder: Path) -> None:
        """Writes a checkpoint that `draftline export` takes."""


def compare(
    hidden: Array, output: Array, places: Array, logprobs: Array, temperature: float
) -> tuple[Array, Array]:
    """A drafter's log-probabilities and the target's probabilities, of the recorded tokens.

    `places` are those tokens' rows in `output`, or -1 where it has none.
    """
    logits = functional.linear(hidden.to(output.dtype), output)
    drafted = logits.float().log_softmax(-1).gather(-1, places.clamp(min=0))
    return drafted, (logprobs.float() / temperature).softmax(-1) * (places >= 0)


def cross_entropy(drafted: Array, wanted: Array) -> Array:
    return -(wanted * drafted).sum(-1)
