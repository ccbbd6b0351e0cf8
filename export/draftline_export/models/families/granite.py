"""Granite: Llama with four multipliers, of which two are folded into the weights."""

from dataclasses import replace
from typing import ClassVar

from draftline_export.checkpoints.tensors import Tensor
from draftline_export.models.branches import FeedForward, Mlp, Routing, SelfAttention
from draftline_export.models.families.experts import mixture
from draftline_export.models.families.llama import Llama
from draftline_export.models.layers import AttentionSpec, NormSpec
from draftline_export.models.network import Architecture


class Granite(Llama):
    classes: tuple[str, ...] = ("GraniteForCausalLM",)

    def describe(self, name: str) -> Architecture:
        scale = self._multiplier("embedding_multiplier")
        return replace(super().describe(name), embedding_scale=scale)

    def final_norm(self) -> NormSpec:
        """The head may be the embedding too, so this scales the logits."""
        norm, scale = super().final_norm(), 1 / self._multiplier("logits_scaling")
        return replace(norm, weight=replace(norm.weight, scale=scale))

    def self_attention(self, index: int, module: str) -> SelfAttention:
        mixer = super().self_attention(index, module)
        return replace(mixer, output=mixer.output.scaled(self._multiplier("residual_multiplier")))

    def attention(self, index: int, module: str) -> AttentionSpec:
        scale = self._multiplier("attention_multiplier")
        return replace(super().attention(index, module), scale=scale)

    def mlp(self, module: str, inner: int) -> Mlp:
        return self._scaled(super().mlp(module, inner))

    def _scaled(self, mlp: Mlp) -> Mlp:
        return replace(mlp, down=mlp.down.scaled(self._multiplier("residual_multiplier")))

    def _multiplier(self, key: str) -> float:
        return self.config.positive(key, 1.0)


class GraniteMoe(Granite):
    classes = ("GraniteMoeForCausalLM",)
    defaults: ClassVar = {**Llama.defaults, "num_local_experts": 8, "num_experts_per_tok": 2}
    has_experts = True

    def feed_forward(self, index: int, layer: str) -> FeedForward:
        config, module = self.config, f"{layer}.block_sparse_moe"
        shape = (config.size("num_local_experts"), self.hidden)
        moe = mixture(
            self,
            Tensor(f"{module}.router.layer.weight", shape, f"{module}.router.weight"),
            f"{module}.experts",
            config.size("intermediate_size"),
            Routing(config.size("num_experts_per_tok"), renormalized=True),
            (f"{module}.input_linear.weight", f"{module}.output_linear.weight"),
        )
        return replace(moe, experts=self._scaled(moe.experts))
