"""Runs a GPU bundle's graphs with no GPU, and compiles them for one."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from draftline.api.loading import choose_settings
from draftline.bundle.folder import open_bundle
from draftline.devices.nvidia.driver import Gpu
from draftline.devices.onnxruntime import cuda_provider
from draftline.devices.tensorrt.engines import GRAPH_VARIABLE
from draftline.devices.tensorrt.opening import build_engines
from draftline.errors import DeviceError
from gpu.double import fake_gpu
from support.bundles import open_parts

GRAPHS = ("portable", "fused")
# From onnx-tensorrt's table of operators for 10.1, and its changelog for what came later.
_OPERATORS = """Add And Cast Concat DequantizeLinear Div Equal Exp Gather Gelu Gemm Greater
    Identity Less Log MatMul Max Min Mul ReduceMean ReduceSum Reshape Shape Sigmoid Slice Softmax
    Split Sqrt Sub TopK Transpose Unsqueeze Where"""
PARSED_SINCE = {
    (10, 1): _OPERATORS.split(),
    (10, 14): ["Attention"],
    (10, 15): ["RMSNormalization", "RotaryEmbedding", "TensorScatter"],
}


def why_no_gpu():
    try:
        Gpu()
    except DeviceError as error:
        return str(error).partition(" (")[0]
    return None


@contextmanager
def cuda_on_cpu():
    """The `cuda` device's own code, with the CPU provider in the CUDA provider's place."""
    with (
        fake_gpu(),
        patch.multiple(cuda_provider, PROVIDER="CPUExecutionProvider", MEMORY="cpu"),
        patch.object(cuda_provider.ort, "preload_dlls"),
    ):
        yield


@contextmanager
def loaded_on_cpu(folder, graph, **settings):
    """The real device, computing `graph` ("portable", "fused" or "cuda") on the CPU provider."""
    with ExitStack() as stack:
        stack.enter_context(cuda_on_cpu() if graph == "cuda" else fake_gpu())
        stack.enter_context(patch.dict(os.environ, {GRAPH_VARIABLE: graph}))
        engines = stack.enter_context(TemporaryDirectory())
        loaded = open_parts(folder, engine_cache=engines, **settings)
        stack.enter_context(loaded.pipeline)
        yield loaded


def compile_with_rtx(folder, graph, engine_cache, sm=86):
    """Real engines, as `build --sm` makes them. It fails if TensorRT ignores an input."""
    pytest.importorskip("tensorrt_rtx")
    bundle = open_bundle(folder)
    settings = replace(choose_settings(bundle), engine_cache=engine_cache)
    with patch.dict(os.environ, {GRAPH_VARIABLE: graph}):
        return build_engines(bundle, settings, sm)
