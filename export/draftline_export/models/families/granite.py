"""Dense Granite: Llama with four multipliers, of which two are folded into the weights."""

from dataclasses import replace

from draftline_export.checkpoints.tensors import Matrix, Tensor
from draftline_export.models.families.llama import Llama
from draftline_export.models.layers import Architecture, Attention, Block


class Granite(Llama):
    classes = ("GraniteForCausalLM",)

    def describe(self, name: str) -> Architecture:
        model = super().describe(name)
        # The head may be the embedding too, so the last norm scales the logits.
        gain = replace(model.final_norm.weight, scale=1 / self._multiplier("logits_scaling"))
        return replace(
            model,
            embedding_scale=self._multiplier("embedding_multiplier"),
            final_norm=replace(model.final_norm, weight=gain),
        )

    def block(self, index: int, layer: str) -> Block:
        block, scale = super().block(index, layer), self._multiplier("residual_multiplier")
        return replace(block, output=_scaled(block.output, scale), down=_scaled(block.down, scale))

    def attention(self, index: int, module: str) -> Attention:
        scale = self._multiplier("attention_multiplier")
        return replace(super().attention(index, module), scale=scale)

    def _multiplier(self, key: str) -> float:
        return self.config.positive(key, 1.0)


def _scaled(matrix: Matrix, scale: float) -> Matrix:
    def each(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(replace(tensor, scale=scale) for tensor in tensors)

    return replace(matrix, parts=each(matrix.parts), biases=each(matrix.biases))
