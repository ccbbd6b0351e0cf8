"""Each family's TensorRT and CUDA graphs, computed on the CPU provider, and compiled.

DRAFTLINE_TEST_EVERY_GRAPH=1 compiles every family in every form, which takes a few minutes.
"""

import os

import pytest

from draftline.bundle.reference import log_softmax, mean_kl
from draftline.devices.checks.reference_run import sequence_logits
from gpu.helpers import GRAPHS, compile_with_rtx, loaded_on_cpu
from models.families import ON_GPU_GRAPHS, TOKENS, WINDOW, int4_limit
from support.bundles import export
from support.tiny import transformers_logits

KL_LIMITS = {"fp16": 1e-3, "int8": 0.02, "int4": None}
EVERY_GRAPH = bool(os.environ.get("DRAFTLINE_TEST_EVERY_GRAPH"))
# float16 may swap two tokens whose logits are this close.
NEAR_TIE = 0.03


def distance(loaded, expected):
    logits = sequence_logits(loaded.devices["target"], TOKENS, first=430)
    return mean_kl(log_softmax(expected[430:]), log_softmax(logits))


@pytest.mark.parametrize("graph", [*GRAPHS, "cuda"])
@pytest.mark.parametrize("name", ON_GPU_GRAPHS)
def test_fp16_gives_transformers_logits_and_greedy_ids(name, graph, family_pair, tmp_path):
    target, draft, expected = family_pair(name)
    device = "cuda" if graph == "cuda" else "tensorrt"
    bundle = export(tmp_path / "bundle", target, draft, device=device, precision="fp16")
    with loaded_on_cpu(bundle, graph, threads=1) as loaded:
        accepted = drafted = 0
        for prompt, length in [(TOKENS[: WINDOW - 3], 3), (TOKENS[:470], None)]:
            result = loaded.pipeline.generate(
                prompt, max_tokens=16, drafter="model", draft_length=length
            )
            ids = result.token_ids
            logits = transformers_logits(target, prompt + ids[:-1])[len(prompt) - 1 :]
            assert (logits.max(axis=1) - logits[range(len(ids)), ids]).max() < NEAR_TIE
            accepted, drafted = accepted + result.stats.accepted, drafted + result.stats.drafted
        assert 0.1 * drafted < accepted < drafted
        assert distance(loaded, expected) < KL_LIMITS["fp16"]


def forms():
    """Unless asked for all, each family takes one form, and each form some family."""
    every = [(precision, graph) for precision in KL_LIMITS for graph in GRAPHS]
    for index, name in enumerate(ON_GPU_GRAPHS):
        for form in every if EVERY_GRAPH else [every[index % len(every)]]:
            yield name, *form


@pytest.mark.parametrize(("name", "precision", "graph"), list(forms()))
def test_tensorrt_graphs_stay_close_and_compile(
    name, precision, graph, family_pair, tmp_path, long_run
):
    target, _, expected = family_pair(name)
    bundle = export(tmp_path / "bundle", target, device="tensorrt", precision=precision)
    with loaded_on_cpu(bundle, graph, threads=1) as loaded:
        assert distance(loaded, expected) < (
            KL_LIMITS[precision] or int4_limit(target, expected, 430)
        )
    if long_run or name == "gemma4":  # it has the most kinds of layer
        compile_with_rtx(bundle, graph, tmp_path / "engines")
        assert any(path.stat().st_size > 10_000 for path in (tmp_path / "engines").rglob("*.*"))
