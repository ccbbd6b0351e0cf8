"""Refuses a configuration that can't fit, before anything is allocated."""

from collections.abc import Mapping

from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.errors import DeviceError
from draftline.system.machine import format_bytes

_CONTEXT_STEP = 32
_STATE_BYTES = 4
# An allowance for execution contexts, CUDA graphs and the libraries' kernels.
_GPU_RESERVE = 400_000_000


def check_gpu_memory(bundle: Bundle, settings: Settings, available: int, overhead: int = 0) -> None:
    """`overhead` is what the engines are known to need beside their weights."""
    float16 = dict.fromkeys(bundle.manifest.models, 2)
    check_memory(bundle, settings, float16, available, _GPU_RESERVE + overhead)


def check_memory(
    bundle: Bundle,
    settings: Settings,
    cache_value_bytes: Mapping[str, int],
    available: int | None,
    working: int = 0,
) -> None:
    """`cache_value_bytes` is the size of one cached number, for each model's role."""
    models = bundle.manifest.models
    weights = sum(bundle.manifest.files[model.weights].bytes for model in models.values())
    per_position = {
        role: 2 * m.layers * m.kv_heads * m.head_dim * cache_value_bytes[role] * settings.slots
        for role, m in models.items()
    }
    per_position["target"] += _STATE_BYTES * models["target"].states_out * settings.slots
    caches = sum(per_position[role] * settings.context_of(m) for role, m in models.items())
    if available is None or weights + working + caches <= available:
        return
    spare = available - weights - working
    fitting = spare // sum(per_position.values()) // _CONTEXT_STEP * _CONTEXT_STEP
    remedy = f"a max_context of {fitting} would fit" if fitting > 0 else "use a lower precision"
    passes = f", running them needs {format_bytes(working)}," if working else ""
    raise DeviceError(
        f"the weights need {format_bytes(weights)}{passes} and {settings.slots} cache slot(s) of "
        f"{settings.max_context} tokens need {format_bytes(caches)}, but only "
        f"{format_bytes(available)} is available; {remedy}"
    )
