"""The GPU graphs' arithmetic, on ONNX Runtime's CPU provider, and their real compilation."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file

from draftline.bundle.reference import log_softmax, mean_kl
from draftline.devices.checks.reference_run import sequence_logits
from draftline.devices.tensorrt.library import find_library
from draftline.errors import DeviceError, ExportError
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.sources import Source
from draftline_export.checkpoints.tensors import Tensor
from draftline_export.lowerings.eager import EagerRun
from draftline_export.models.blueprint import Blueprint
from draftline_export.models.families import describe
from draftline_export.models.layers import NormSpec
from draftline_export.models.rope import Rope
from draftline_export.routes import family as family_route
from gpu.double import fake_gpu
from gpu.double.tensorrt import FUSED_OPERATORS
from gpu.helpers import GRAPHS, PARSED_SINCE, compile_with_rtx, loaded_on_cpu
from support.bundles import export
from support.passes import keep, rows_of
from support.tiny import transformers_logits, write_checkpoint

TEXT = np.random.default_rng(0).integers(3, 320, 300).tolist()
# Two branches from row 0, the second of which forks again, and a second root.
TREE, PARENTS = [11, 12, 13, 14, 15, 16, 17, 18, 19], [-1, 0, 1, 0, 3, 3, 5, 6, -1]
KL_LIMIT = 1e-3
ROUNDING = {"fp16": 0.001, "int8": 0.01, "int4": 0.12}
"""The most that a precision may move a matrix, as a share of its norm."""


def path_to(row):
    return [] if row < 0 else [*path_to(PARENTS[row]), row]


def assert_matches(device, expected_after):
    """Prefill, chains across a span's edge, a tree, a kept branch and a rollback."""

    def compare(actual, expected):
        assert mean_kl(log_softmax(expected), log_softmax(actual)) < KL_LIMIT

    compare(sequence_logits(device, TEXT, 235), expected_after(TEXT)[235:])
    prefix = TEXT[:40]
    if device.limits.trees:
        paths = [prefix + [TREE[step] for step in path_to(row)] for row in range(len(TREE))]
        expected = np.stack([expected_after(path)[-1] for path in paths])
        compare(rows_of(device, 40, TREE, PARENTS), expected)
        keep(device, 0, 40, path_to(7))
        prefix = paths[7]
    compare(rows_of(device, len(prefix), [7, 8, 9]), expected_after([*prefix, 7, 8, 9])[-3:])
    compare(rows_of(device, 20, [5]), expected_after([*TEXT[:20], 5])[-1:])


def stored_matrix(graph_file, matrix):
    initializers = ir.load(graph_file).graph.initializers
    if matrix.name in initializers:
        return initializers[matrix.name].const_value.numpy().astype(np.float32)
    levels = initializers[f"{matrix.name}.levels"].const_value.numpy()
    scales = next(v for n, v in initializers.items() if n.startswith(f"{matrix.name}.scales"))
    scales = scales.const_value.numpy().astype(np.float32).reshape(matrix.outputs, -1, 1)
    if levels.dtype == np.uint8 and levels[0].size < matrix.inputs:  # MatMulNBits' layouts
        levels = np.stack([levels & 15, levels >> 4], axis=-1) - 8.0
    elif levels.dtype == np.uint8:
        levels = levels - 128.0
    blocks = levels.astype(np.float32).reshape(*scales.shape[:2], -1)
    return (blocks * scales).reshape(matrix.outputs, -1)[:, : matrix.inputs]


def rounded_checkpoint(source, graph_file, precision, folder):
    """With the graph's own weights, so that int4 is held as tightly as fp16."""

    def round_matrices(tensors):
        for matrix in describe(Source(str(source), None)).matrices:
            original = [tensors[part.name] for part in matrix.parts]
            stored, whole = stored_matrix(graph_file, matrix), np.vstack(original)
            assert np.linalg.norm(stored - whole) < ROUNDING[precision] * np.linalg.norm(whole)
            ends = np.cumsum([len(part) for part in original])
            for part, rows in zip(original, np.split(stored, ends[:-1]), strict=True):
                part[:] = rows

    edit_tensors(shutil.copytree(source, folder), round_matrices)
    return folder


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("graph", [*GRAPHS, "cuda"])
def test_each_graph_matches_transformers(gpu_bundle, tiny_target, tmp_path, graph, precision):
    bundle = gpu_bundle(precision, "cuda" if graph == "cuda" else "tensorrt")
    file = bundle / f"target.{graph}.onnx"
    source = rounded_checkpoint(tiny_target, file, precision, tmp_path / "rounded")
    with loaded_on_cpu(bundle, graph) as loaded:
        target = loaded.devices["target"]
        assert graph in target.description
        assert_matches(target, lambda tokens: transformers_logits(source, tokens))


@pytest.fixture(scope="module")
def every_layer(tmp_path_factory):
    """A model that uses each option of layers.py, its bundles, and its specified logits."""
    folder = tmp_path_factory.mktemp("every-layer")
    source = write_checkpoint(
        folder / "source", num_hidden_layers=3, attention_bias=True, mlp_bias=True
    )
    random = np.random.default_rng(1)
    gains = {size: random.normal(0, 0.2, size).astype(np.float32) for size in (16, 64)}
    edit_tensors(source, lambda tensors: tensors.update({f"gain{n}": g for n, g in gains.items()}))
    head, wide = (NormSpec(Tensor(f"gain{size}", (size,)), 1e-5, offset=1.0) for size in gains)
    plain = describe(Source(str(source), None))
    attentions = (
        {"window": 3, "query_norm": head, "key_norm": head, "scale": 0.4},
        {"rope": Rope((1.0, 0.3, 0.05), magnitude=1.2)},
        {"window": 8, "rope": None},
    )
    others = (
        {"mlp": replace(plain.blocks[0].mlp, activation="gelu_tanh")},
        {"after_mixer": wide, "after_mlp": wide},
        {},
    )
    blocks = tuple(
        replace(
            block,
            mixer=replace(block.mixer, attention=replace(block.mixer.attention, **attention)),
            **other,
        )
        for block, attention, other in zip(plain.blocks, attentions, others, strict=True)
    )
    model = replace(plain, blocks=blocks, embedding_scale=3.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(family_route, "describe", lambda source, context: model)
        for device in ("tensorrt", "cuda"):
            export(folder / device, source, device=device, precision="fp16", max_context=301)
    checkpoint = Checkpoint(Source(str(source), None))
    return folder, lambda tokens: EagerRun(Blueprint(model, checkpoint), tokens).logits


def edit_tensors(checkpoint, edit):
    tensors = load_file(checkpoint / "model.safetensors")
    edit(tensors)
    save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("graph", [*GRAPHS, "cuda"])
def test_every_kind_of_layer_matches_the_eager_lowering(every_layer, graph):
    folder, expected_after = every_layer
    if graph == "cuda":
        pytest.importorskip("onnxruntime", "1.24")  # before that, its windows are refused
    with loaded_on_cpu(folder / ("cuda" if graph == "cuda" else "tensorrt"), graph) as loaded:
        assert_matches(loaded.devices["target"], expected_after)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_tensorrt_rtx_compiles_quantized_engines(tiny_target, tmp_path, precision, graph):
    bundle = export(tmp_path / "bundle", tiny_target, device="tensorrt", precision=precision)
    [engine] = compile_with_rtx(bundle, graph, tmp_path)
    assert engine.graph == graph
    assert engine.path.stat().st_size > (bundle / "target.weights").stat().st_size


@pytest.mark.parametrize("graph", GRAPHS)
def test_tensorrt_rtx_compiles_every_kind_of_layer_in_fp16(every_layer, tmp_path, graph):
    [engine] = compile_with_rtx(every_layer[0] / "tensorrt", graph, tmp_path)
    assert engine.graph == graph
    assert engine.path.stat().st_size > 0


def test_an_input_that_tensorrt_ignores_is_refused(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr("draftline_export.lowerings.tensorrt._FusedLowering._mask", lambda *_: None)
    bundle = export(tmp_path / "bundle", tiny_target, device="tensorrt")
    with pytest.raises(DeviceError, match="ignores the input 'ancestors'"):
        compile_with_rtx(bundle, "fused", tmp_path)


@pytest.mark.parametrize("version", ["10.3", "10.13", "10.14", "10.15", "10.16", "11.4"])
def test_each_version_gets_only_graphs_that_its_parser_lists(gpu_bundle, every_layer, version):
    release = tuple(map(int, version.split(".")))
    listed = {name for since, names in PARSED_SINCE.items() if since <= release for name in names}
    with fake_gpu(version):
        graphs = GRAPHS if find_library().has_fused_layers else ["portable"]
    for folder in (gpu_bundle("int4"), every_layer[0] / "tensorrt"):
        used = {
            graph: {n.domain + n.op_type for n in ir.load(folder / f"target.{graph}.onnx").graph}
            for graph in GRAPHS
        }
        assert [graph for graph in GRAPHS if used[graph] <= listed] == list(graphs)
        assert used["fused"] >= FUSED_OPERATORS


def test_int8_is_never_a_stand_in(gpu_bundle):
    """TensorRT documents weight-only quantization for int4 alone."""

    def dequantized(folder, role):
        graph = ir.load(folder / f"{role}.portable.onnx").graph
        return {n.inputs[0].name: n.inputs[0].dtype for n in graph if "Dequantize" in n.op_type}

    assert set(dequantized(gpu_bundle("int4"), "target").values()) == {ir.DataType.INT4}
    assert not any("lm_head" in name for name in dequantized(gpu_bundle("int8"), "target"))
    assert not dequantized(gpu_bundle("int8"), "draft")
    assert dequantized(gpu_bundle("int8", draft_precision="int8"), "draft")


@pytest.mark.parametrize("graph", GRAPHS)
def test_norms_and_softmax_are_typed_float32(every_layer, graph):
    """The CPU provider widens float16 by itself, so running the graph can't show this."""
    model = onnx.load(every_layer[0] / "tensorrt" / f"target.{graph}.onnx")
    onnx.checker.check_model(model, full_check=True)
    typed = ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph
    fragile = {"ReduceMean", "RMSNormalization", "Softmax", "Gelu", "Exp"}
    assert {n.inputs[0].dtype for n in typed if n.op_type in fragile} == {ir.DataType.FLOAT}


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_scales_are_positive_even_for_zero_weights(tmp_path, precision):
    source = write_checkpoint(tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][:9].fill(0))
    bundle = export(tmp_path / "bundle", source, device="tensorrt", precision=precision)
    graph = ir.load(bundle / "target.portable.onnx").graph
    nodes = [node for node in graph if node.op_type == "DequantizeLinear"]
    assert {node.inputs[0].dtype.name for node in nodes} == {precision.upper()}
    assert all(node.inputs[1].const_value.numpy().min() > 0 for node in nodes)


def scaled_checkpoint(folder, factor, *names):
    def scale(tensors):
        for name in names:
            tensors[name] *= factor

    edit_tensors(write_checkpoint(folder), scale)
    return folder


@pytest.mark.parametrize("graph", [*GRAPHS, "cuda"])
def test_a_residual_whose_square_overflows_fp16_is_fine(tmp_path, graph):
    source = scaled_checkpoint(tmp_path / "source", 20_000, "model.embed_tokens.weight")
    device = "cuda" if graph == "cuda" else "tensorrt"
    bundle = export(tmp_path / "bundle", source, device=device, precision="fp16")
    with loaded_on_cpu(bundle, graph) as loaded:
        actual = sequence_logits(loaded.devices["target"], TEXT[:16])
    np.testing.assert_allclose(actual, transformers_logits(source, TEXT[:16]), atol=0.05)


@pytest.mark.parametrize("precision", ROUNDING)
def test_a_weight_that_overflows_fp16_is_refused(tmp_path, precision):
    source = scaled_checkpoint(tmp_path / "source", 1e7, "model.layers.1.mlp.down_proj.weight")
    with pytest.raises(ExportError, match=r"layers.1.mlp.down_proj.*overflows float16"):
        export(tmp_path / "bundle", source, device="tensorrt", precision=precision)
