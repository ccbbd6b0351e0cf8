"""Medusa: head i reads the target's final state at t, and predicts the token at t + i + 2."""

from dataclasses import dataclass
from functools import reduce
from itertools import count, takewhile

from draftline.arrays import Floats
from draftline.bundle.head_format import PARALLEL, parallel_rows
from draftline_export.checkpoints.tensors import SourceMatrix
from draftline_export.models.heads.base import Head, Setting, matrix
from draftline_export.models.layers import NormSpec, Operators, V

_WHOLE_MODEL_PREFIX = "medusa_head."


@dataclass(frozen=True, kw_only=True)
class Medusa(Head):
    kind = PARALLEL
    target_norm: NormSpec
    layers: tuple[tuple[SourceMatrix, ...], ...]
    """By head."""
    outputs: tuple[SourceMatrix, ...]
    """By head."""

    def hidden_states(self, ops: Operators[V], states: V) -> list[V]:
        """What each head's output matrix reads."""

        def residual_layer(x: V, layer: SourceMatrix) -> V:
            return ops.add(x, ops.silu(ops.linear(x, layer)))

        final = ops.normalize(states, self.target_norm)
        return [reduce(residual_layer, layers, final) for layers in self.layers]

    def logits(self, ops: Operators[V]) -> V:
        """Each row is zero for all heads but its own, so a shared matrix is read only once."""
        states, marks = map(ops.wanted_rows, self.inputs(ops))
        by_output: dict[SourceMatrix, list[V]] = {}
        for index, x in enumerate(self.hidden_states(ops, states)):
            marked = ops.multiply(x, ops.columns(marks, index, index + 1))
            by_output.setdefault(self.outputs[index], []).append(marked)
        shares = [ops.linear(reduce(ops.add, rows), output) for output, rows in by_output.items()]
        return reduce(ops.add, shares)

    def example(self, tokens: list[int], states: Floats) -> tuple[list[int], Floats]:
        return [0] * self.depth, parallel_rows(states[-1], self.depth)


def describe_medusa(setting: Setting) -> tuple[Medusa]:
    """It counts the tensors, because published configs understate the number of heads."""
    shapes, hidden = setting.shapes, setting.hidden
    whole_model = f"{_WHOLE_MODEL_PREFIX}0.0.linear.weight" in shapes
    prefix = _WHOLE_MODEL_PREFIX if whole_model else ""

    def held(pattern: str) -> int:
        return len(list(takewhile(lambda i: prefix + pattern.format(i) in shapes, count())))

    heads, layers = held("{}.0.linear.weight"), held("0.{}.linear.weight")
    if not heads:
        raise setting.config.error("these weights are not Medusa's: they lack '0.0.linear.weight'")
    kept = range(min(heads, setting.max_draft))
    names = [f"{prefix}{i}.{layers}" for i in kept]
    # Version 2 of the format gives the heads no output matrices of their own.
    outputs = [setting.output(n if f"{names[0]}.weight" in shapes else "lm_head") for n in names]
    medusa = Medusa(
        name="medusa",
        hidden=hidden,
        taps=(len(setting.target.blocks),),
        depth=len(kept),
        own_columns=len(kept),
        target_norm=setting.final_norm(),
        layers=tuple(
            tuple(
                matrix(f"{prefix}{i}.{j}.linear", hidden, hidden, bias=True) for j in range(layers)
            )
            for i in kept
        ),
        outputs=tuple(outputs),
        head=outputs[0],
    )
    return (medusa,)
