"""What only a real GPU can show. Run it with `pytest -m gpu`."""

import pytest

import draftline
from draftline.devices.nvidia.driver import Gpu
from draftline.devices.onnxruntime.cuda_provider import require_provider
from draftline.devices.tensorrt.engines import GRAPH_VARIABLE
from draftline.devices.tensorrt.library import find_library
from draftline.errors import DeviceError
from draftline.verify.findings import check_references, check_speculation
from gpu.helpers import GRAPHS, why_no_gpu
from gpu.test_graphs import assert_matches
from support.bundles import REAL_MODEL, STORY, export, open_parts
from support.tiny import transformers_logits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(why_no_gpu()), reason=why_no_gpu() or "")]


@pytest.fixture(params=[*GRAPHS, "cuda"])
def device(request, monkeypatch):
    try:
        if request.param == "cuda":
            require_provider()
            return "cuda"
        library = find_library()
    except DeviceError as error:
        pytest.skip(str(error))
    if request.param == "fused" and not library.has_fused_layers:
        pytest.skip(f"{library.title} has no fused layers")
    monkeypatch.setenv(GRAPH_VARIABLE, request.param)
    return "tensorrt"


def test_prefill_chains_trees_and_rollback_match_transformers(device, gpu_bundle, tiny_target):
    loaded = open_parts(gpu_bundle("fp16", device))
    with loaded.pipeline:
        assert_matches(loaded.devices["target"], lambda ids: transformers_logits(tiny_target, ids))


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_check_passes_with_cuda_graphs(device, gpu_bundle, caplog, precision):
    loaded = open_parts(gpu_bundle(precision, device))
    with loaded.pipeline:
        findings = [*check_references(loaded), *check_speculation(loaded)]
    assert [finding for finding in findings if not finding.passed] == []
    assert "without CUDA graphs" not in caplog.text


def test_closing_returns_the_memory(device, gpu_bundle):
    available = []
    for _ in range(5):
        with draftline.load(gpu_bundle("fp16", device), cache_slots=4) as pipeline:
            pipeline.generate(STORY, max_tokens=16)
        available.append(Gpu().available_memory())
    assert available[1] - available[-1] < 100_000_000


@pytest.mark.real_model
def test_a_real_model_answers(device, tmp_path):
    with draftline.load(export(tmp_path / "bundle", REAL_MODEL, device=device)) as pipeline:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in pipeline.generate(question, max_tokens=24).text
