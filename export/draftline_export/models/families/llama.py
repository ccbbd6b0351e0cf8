"""Llama, and models that share its layout, such as SmolLM2. Other families say how they differ."""

from collections.abc import Mapping
from typing import Any, ClassVar

from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.tensors import Matrix, Tensor
from draftline_export.models.layers import Architecture, Attention, Block, Norm
from draftline_export.models.rope import Rope, read_rope, rope_section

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

    def __init__(self, config: Config, context: int | None) -> None:
        self.config = config = config.with_defaults(self.defaults)
        self.context = context
        self.layers = config.size("num_hidden_layers")
        self.hidden = config.size("hidden_size")
        self.inner = config.size("intermediate_size")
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
            final_norm=self.norm("model.norm"),
            head=embedding if tied else self._table("lm_head"),
        )

    def check(self) -> None:
        """Refuses a config whose blocks would differ from those described here."""
        config = self.config
        for key in _NOT_IMPLEMENTED:
            config.expect(key, False, {})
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
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        return Block(
            attention_norm=self.norm(f"{layer}.input_layernorm"),
            qkv=self.stack(attn, self.hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            attention=self.attention(index, attn),
            output=self.stack(attn, queries, o_proj=self.hidden),
            mlp_norm=self.norm(f"{layer}.post_attention_layernorm"),
            gate_up=self.stack(mlp, self.hidden, gate_proj=self.inner, up_proj=self.inner),
            down=self.stack(mlp, self.inner, down_proj=self.hidden),
        )

    def attention(self, index: int, module: str) -> Attention:
        scale, rope = self.head_dim**-0.5, self.rope(index)
        window = self.config.size("sliding_window") if self.slides(index) else None
        return Attention(self.heads, self.kv_heads, self.head_dim, scale, rope, window)

    def slides(self, index: int) -> bool:
        """Whether this layer sees only the last `sliding_window` positions."""
        return False

    def stated_to_slide(self, index: int, otherwise: bool) -> bool:
        if not self.config.has("layer_types"):
            return otherwise
        kind = self.config.items("layer_types", str, self.layers)[index]
        if kind not in (SLIDING, FULL):
            raise self.config.error(f"layer_types holds '{kind}', which is not supported")
        return kind == SLIDING

    def rope(self, index: int) -> Rope | None:
        section = self.rope_section(index)
        fraction = self.rotated_fraction(section)
        rotated = int(self.head_dim * fraction)
        if rotated % _VECTOR or not 0 < rotated <= self.head_dim:
            raise section.error(
                f"partial_rotary_factor = {fraction} is not supported: "
                f"it must turn a multiple of {_VECTOR} of a head's {self.head_dim} values"
            )
        return read_rope(self.config, section, rotated, self.context)

    def rope_section(self, index: int) -> Config:
        return rope_section(self.config.with_defaults({"rope_theta": 10000.0}))

    def rotated_fraction(self, section: Config) -> float:
        section.expect("partial_rotary_factor", 1)
        return 1.0

    def has_bias(self, projection: str) -> bool:
        in_attention = projection in ("q_proj", "k_proj", "v_proj", "o_proj")
        return self.config.get("attention_bias" if in_attention else "mlp_bias", bool, False)

    def norm(self, name: str, size: int | None = None) -> Norm:
        epsilon = self.config.get("rms_norm_eps", float, 1e-6)
        return Norm(Tensor(f"{name}.weight", (size or self.hidden,)), epsilon, self.norm_offset)

    def stack(self, module: str, inputs: int, **outputs: int) -> Matrix:
        sizes = outputs.items()
        weights = [Tensor(f"{module}.{n}.weight", (size, inputs)) for n, size in sizes]
        biases = [Tensor(f"{module}.{n}.bias", (size,)) for n, size in sizes if self.has_bias(n)]
        return Matrix(f"{module}.{'+'.join(outputs)}", tuple(weights), tuple(biases))

    def _table(self, name: str, alias: str | None = None) -> Matrix:
        tensor = Tensor(f"{name}.weight", (self.config.size("vocab_size"), self.hidden), alias)
        return Matrix(name, (tensor,), sensitive=True)
