"""Makes a target's finished graphs return the residual streams that its heads read.

Editing the graphs, rather than building them again, lets a head join a bundle without touching
the target's weights. A program gets its taps as it is loaded.
"""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from draftline.bundle.head_format import STATES_OUT
from draftline.bundle.manifest import ModelInfo
from draftline_export.lowerings.graph import save_model


def residual_name(depth: int) -> str:
    return f"residual.{depth}"


def tap_target(folder: Path, target: ModelInfo, taps: list[int], hidden_size: int) -> ModelInfo:
    width, graphs = len(taps) * hidden_size, {}
    for variant, info in target.graphs.items():
        path = folder / info.file
        model = ir.load(path)
        graph = model.graph
        for earlier in [value for value in graph.outputs if value.name == STATES_OUT]:
            graph.outputs.remove(earlier)
            graph.remove([node for node in graph if earlier in node.outputs], safe=True)
        values = {value.name: value for node in graph for value in node.outputs}
        residuals = [values[residual_name(depth)] for depth in taps]
        node = ir.node("Concat", residuals, {"axis": 1}, name=STATES_OUT)
        graph.append(node)
        output = node.outputs[0]
        output.name, output.dtype = STATES_OUT, ir.DataType.FLOAT
        output.shape = ir.Shape(["rows", width])
        graph.outputs.append(output)
        path.unlink()  # it may be a hard link to a file of the bundle in use
        graphs[variant] = save_model(model, path)
    return replace(target, graphs=graphs, taps=taps, states_out=width)
