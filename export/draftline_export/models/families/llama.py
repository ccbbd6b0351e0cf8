"""Llama, and models that share its layout, such as SmolLM2. Other families say how they differ."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftline.program.steps import Activation
from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.tensors import SourceMatrix, Tensor
from draftline_export.models.branches import FeedForward, Mixer, Mlp, SelfAttention
from draftline_export.models.layers import AttentionSpec, NormSpec
from draftline_export.models.network import Architecture, Block
from draftline_export.models.rope import Rope, read_rope, rope_section, rope_type

SLIDING, FULL = "sliding_attention", "full_attention"
_VECTOR = 16
"""The attention operators take heads, and their rotated parts, in whole vectors."""
_NOT_IMPLEMENTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
)


class Llama:
    classes: tuple[str, ...] = ("LlamaForCausalLM",)
    """What config.json's `architectures` may name."""
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    """What transformers assumes for a key that is absent."""
    norm_offset = 0.0
    activation: Activation = "silu"
    layer_kinds: tuple[str, ...] = (SLIDING, FULL)
    """What `layer_types` may hold."""
    implements: tuple[str, ...] = ()
    """Those of the keys above that this family does read."""
    has_experts = False

    def __init__(self, config: Config, context: int | None) -> None:
        self.config = config = config.with_defaults(self.defaults)
        self.context = context
        self.layers = config.size("num_hidden_layers")
        self.hidden = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_dim = config.size("head_dim", self.hidden // self.heads)

    def describe(self, name: str) -> Architecture:
        config = self.config
        config.expect("architectures", *([known] for known in self.classes))
        config.expect("is_causal", True)
        self.check()
        tied = config.get("tie_word_embeddings", bool, False)
        embedding = self._table("model.embed_tokens", "lm_head.weight" if tied else None)
        return Architecture(
            name=name,
            max_positions=config.size("max_position_embeddings"),
            embedding=embedding,
            blocks=tuple(self.block(i, f"model.layers.{i}") for i in range(self.layers)),
            final_norm=self.final_norm(),
            head=embedding if tied else self._table("lm_head"),
        )

    def final_norm(self) -> NormSpec:
        return self.norm("model.norm")

    def check(self) -> None:
        """Refuses a config whose blocks would differ from those described here."""
        config = self.config
        for key in _NOT_IMPLEMENTED:
            config.without(*self.implements).expect(key, False, {})
        self.check_activation()
        if self.heads % self.kv_heads:
            raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % _VECTOR:
            raise config.error(
                f"head_dim = {self.head_dim} is not supported, only multiples of {_VECTOR}"
            )

    def check_activation(self) -> None:
        self.config.expect("hidden_act", "silu", "swish")

    def block(self, index: int, layer: str) -> Block:
        return Block(
            self.norm(f"{layer}.input_layernorm"),
            self.mixer(index, layer),
            self.norm(f"{layer}.post_attention_layernorm"),
            self.feed_forward(index, layer),
        )

    def mixer(self, index: int, layer: str) -> Mixer:
        return self.self_attention(index, f"{layer}.self_attn")

    def self_attention(self, index: int, module: str) -> SelfAttention:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return SelfAttention(
            qkv=self.stack(module, self.hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            attention=self.attention(index, module),
            output=self.stack(module, queries, o_proj=self.hidden),
        )

    def feed_forward(self, index: int, layer: str) -> FeedForward:
        return self.mlp(f"{layer}.mlp", self.config.size("intermediate_size"))

    def mlp(self, module: str, inner: int) -> Mlp:
        gate_up = self.stack(module, self.hidden, gate_proj=inner, up_proj=inner)
        return Mlp(gate_up, self.stack(module, inner, down_proj=self.hidden), self.activation)

    def attention(self, index: int, module: str) -> AttentionSpec:
        scale, rope = self.head_dim**-0.5, self.rope(index)
        window = self.config.size("sliding_window") if self.slides(index) else None
        return AttentionSpec(self.heads, self.kv_heads, self.head_dim, scale, rope, window)

    def with_head_norms(self, attention: AttentionSpec, query: str, key: str) -> AttentionSpec:
        query_norm, key_norm = (self.norm(name, attention.head_dim) for name in (query, key))
        return replace(attention, query_norm=query_norm, key_norm=key_norm)

    def slides(self, index: int) -> bool:
        """Whether this layer sees only the last `sliding_window` positions."""
        return False

    def stated_to_slide(self, index: int, otherwise: bool) -> bool:
        return self.stated_kind(index, SLIDING if otherwise else FULL) == SLIDING

    def stated_kind(self, index: int, otherwise: str) -> str:
        if not self.config.has("layer_types"):
            return otherwise
        kind = self.config.items("layer_types", str, self.layers)[index]
        if kind not in self.layer_kinds:
            raise self.config.error(f"layer_types holds '{kind}', which is not supported")
        return kind

    def rope(self, index: int) -> Rope | None:
        section = self.rope_section(index)
        fraction = 1.0 if rope_type(section) == "proportional" else self.rotated_fraction(section)
        rotated = int(self.head_dim * fraction)
        if rotated % _VECTOR or not 0 < rotated <= self.head_dim:
            raise section.error(
                f"partial_rotary_factor = {fraction} is not supported: "
                f"it must turn a multiple of {_VECTOR} of a head's {self.head_dim} values"
            )
        return read_rope(self.config, section, rotated, self.context)

    def rope_section(self, index: int) -> Config:
        return rope_section(self.config.with_defaults({"rope_theta": 10000.0}))

    def rope_by_layer(self, index: int) -> Config:
        """For the families whose `rope_parameters` has a section for each kind of layer."""
        by_layer = self.config.section("rope_parameters")
        for key in sorted(by_layer.values.keys() - {SLIDING, FULL}):
            by_layer.expect(key)
        return by_layer.section(SLIDING if self.slides(index) else FULL)

    def rotated_fraction(self, section: Config) -> float:
        section.expect("partial_rotary_factor", 1)
        return 1.0

    def has_bias(self, projection: str) -> bool:
        in_attention = projection in ("q_proj", "k_proj", "v_proj", "o_proj")
        return self.config.get("attention_bias" if in_attention else "mlp_bias", bool, False)

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        epsilon = self.config.get("rms_norm_eps", float, 1e-6)
        return NormSpec(Tensor(f"{name}.weight", (size or self.hidden,)), epsilon, self.norm_offset)

    def stack(
        self, module: str, inputs: int, *, bias: bool = False, **outputs: int
    ) -> SourceMatrix:
        sizes = outputs.items()
        weights = [Tensor(f"{module}.{n}.weight", (size, inputs)) for n, size in sizes]
        biases = [
            Tensor(f"{module}.{n}.bias", (size,)) for n, size in sizes if bias or self.has_bias(n)
        ]
        return SourceMatrix(f"{module}.{'+'.join(outputs)}", tuple(weights), tuple(biases))

    def _table(self, name: str, alias: str | None = None) -> SourceMatrix:
        tensor = Tensor(f"{name}.weight", (self.config.size("vocab_size"), self.hidden), alias)
        return SourceMatrix(name, (tensor,), sensitive=True)
