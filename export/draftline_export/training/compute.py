"""Where training runs, and in which number format."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from draftline.errors import DeviceError
from draftline.inputs.validation import check_choice
from draftline.system.machine import usable_memory

Array = Any
"""A torch tensor."""


@dataclass(frozen=True)
class Compute:
    device: str
    dtype: Any
    """Of matrix products. Norms, losses and the weights being trained are in float32."""

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"

    def free_memory(self) -> int | None:
        return int(torch.cuda.mem_get_info()[0]) if self.device == "cuda" else usable_memory()


def choose_compute(device: str | None, threads: int) -> Compute:
    """With no `device`, it takes a GPU if torch sees one."""
    has_gpu = torch.cuda.is_available()
    device = check_choice("device", device or ("cuda" if has_gpu else "cpu"), ("cpu", "cuda"))
    torch.set_num_threads(threads)
    if device == "cpu":
        return Compute(device, min((torch.float32, torch.bfloat16), key=_product_seconds))
    if not has_gpu:
        raise DeviceError(
            "torch sees no CUDA GPU; install a CUDA build of torch, or pass --device cpu"
        )
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Compute(device, torch.bfloat16 if native else torch.float32)


def _product_seconds(dtype: Any) -> float:
    """bfloat16 is several times faster than float32 on some processors, and slower on others."""
    x, times = torch.ones(256, 512, dtype=dtype), []
    for _ in range(4):
        began = perf_counter()
        torch.nn.functional.linear(x, x)
        times.append(perf_counter() - began)
    return min(times)
