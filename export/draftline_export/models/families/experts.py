"""A mixture of experts, in each way that checkpoints store one."""

from draftline_export.checkpoints.tensors import Fused, SourceMatrix, Tensor
from draftline_export.models.branches import Mixture, Mlp, Routing
from draftline_export.models.families.llama import Llama


def mixture(
    family: Llama,
    router: Tensor,
    module: str,
    inner: int,
    routing: Routing,
    aliases: tuple[str, ...] = (),
) -> Mixture:
    """`router` has a row for each expert. `aliases` are other names for the two fused tensors."""
    count, hidden = router.shape
    if routing.count > count:
        raise family.config.error(f"each token takes {routing.count} of only {count} experts")

    def fused(name: str, alias: str | None, shape: tuple[int, int], *parts: str) -> SourceMatrix:
        separate = tuple(
            Tensor(f"{module}.{n}.{part}.weight", shape) for n in range(count) for part in parts
        )
        whole = (count, len(parts) * shape[0], shape[1])
        tensor = Fused(f"{module}.{name}", whole, alias, separate=separate)
        return SourceMatrix(tensor.name, (tensor,), experts=count)

    first, second = aliases or (None, None)
    gate_up = fused("gate_up_proj", first, (inner, hidden), "gate_proj", "up_proj")
    down = fused("down_proj", second, (hidden, inner), "down_proj")
    # A rounded router would choose other experts, which costs far more than its bytes.
    scores = SourceMatrix(router.name, (router,), exact=True)
    return Mixture(scores, routing, Mlp(gate_up, down, family.activation))


def qwen_mixture(family: Llama, module: str, *, renormalized: bool) -> Mixture:
    config = family.config
    count = config.size("num_local_experts" if config.has("num_local_experts") else "num_experts")
    router = Tensor(f"{module}.gate.weight", (count, family.hidden))
    routing = Routing(config.size("num_experts_per_tok"), renormalized)
    return mixture(
        family, router, f"{module}.experts", config.size("moe_intermediate_size"), routing
    )
