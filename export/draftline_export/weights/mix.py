"""Which of a model's matrices take other bits than the rest, in int4 on the kernels."""

from dataclasses import replace

from draftline_export.models.branches import Mlp
from draftline_export.models.network import Architecture, Block

_LAYERS_FOR_ONE_AT_EACH_END = 12


def mixed_for_draft(model: Architecture) -> Architecture:
    """Its logits are only guesses, and in int8 they would take a third of a step."""
    return replace(model, head=replace(model.head, name="guesses", sensitive=False))


def mixed_for_target(model: Architecture) -> Architecture:
    """The down projections at either end cause the most error for their size."""
    count = len(model.blocks)
    end = count // _LAYERS_FOR_ONE_AT_EACH_END
    blocks = (
        block if end <= layer < count - end else _with_sensitive_down(block)
        for layer, block in enumerate(model.blocks)
    )
    return replace(model, blocks=tuple(blocks))


def _with_sensitive_down(block: Block) -> Block:
    if not isinstance(mlp := block.mlp, Mlp):
        return block
    return replace(block, mlp=replace(mlp, down=replace(mlp.down, sensitive=True)))
