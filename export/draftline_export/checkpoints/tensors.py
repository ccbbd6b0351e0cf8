"""Names what is to be read from a checkpoint."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tensor:
    """One tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    alias: str | None = None
    """Another name that it may be stored under."""
    scale: float = field(default=1.0, kw_only=True)
    """Its values are multiplied by this as they are read."""


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs] tensors that share an input, stacked so that they run as one product."""

    name: str
    parts: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()
    sensitive: bool = False
    """Kept in int8 when the rest of the model is int4."""

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]
