"""Turns a bundle of format 1 or 2 into format 3 as it is loaded. Its files stay as they are.

Those formats hold an ONNX graph of Draftline's operators in place of a program. `train` keeps such
a graph, so it can be met under a newer manifest too.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from draftline.bundle.manifest import ModelInfo, is_small_tensor
from draftline.bundle.migrations.kernel_graph import read_kernel_graph
from draftline.bundle.migrations.onnx_file import read_tensors
from draftline.errors import BundleError
from draftline.program.program import Program

_CACHE_SIZES = ("layers", "kv_heads", "head_dim")


def upgrade_manifest(data: Any, folder: Path) -> Any:
    if not (isinstance(data, dict) and data.get("format_version") in (1, 2)):
        return data
    try:
        return data | {"models": {r: _upgrade_model(m, folder) for r, m in data["models"].items()}}
    except (AttributeError, LookupError, TypeError) as error:
        raise BundleError(f"its models are malformed ({error!r})") from error


def read_old_program(path: Path, model: ModelInfo) -> Program | None:
    """None for a file that needs no migration."""
    return read_kernel_graph(path, model) if path.suffix == ".onnx" else None


def _upgrade_model(model: dict[str, Any], folder: Path) -> dict[str, Any]:
    first, graphs = {name: model[name] for name in _CACHE_SIZES}, dict(model["graphs"])
    program = graphs.pop("kernels", {}).get("file")
    for name in graphs.keys() & {"stock", "optimum"}:
        small = _small_tensors(folder / Path(graphs[name]["file"]).name)
        graphs[name] = graphs[name] | {"small_tensors": small}
    caches = [first, *model.get("more_caches", ())] if first["layers"] else []
    return model | {"caches": caches, "graphs": graphs, "program": program}


def _small_tensors(graph: Path) -> dict[str, list[int]]:
    with suppress(OSError, LookupError, ValueError):  # the checks of files then name the damage
        return {
            name: [tensor.offset, *tensor.shape]
            for name, tensor in read_tensors(graph).items()
            if tensor.offset is not None
            and tensor.dtype == "<f4"
            and is_small_tensor(name, tensor.shape)
        }
    return {}
