"""What applications call: tokens, scores, lists, threads and tasks."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import draftline
from draftline import DraftlineError, NumericalError, OptionError, PromptError
from support.bundles import STORY, export
from support.scripted import ScriptedDevice, byte_pipeline, chaotic
from support.stepping import assert_pages_returned

PROMPTS = [STORY, "the ships that sailed", [5, 6, 7], "a story"]
TEXT = np.random.default_rng(0).integers(3, 320, 512).tolist()


@pytest.fixture
def pipeline(tiny_bundle):
    with draftline.load(tiny_bundle(), threads=1, cache_slots=2) as loaded:
        yield loaded


def test_tokenize_gives_the_ids_that_generate_reads(pipeline):
    for prompt in PROMPTS:
        ids, result = pipeline.tokenize(prompt), pipeline.generate(prompt, max_tokens=9)
        assert len(ids) == result.stats.prompt_tokens
        assert pipeline.generate(ids, max_tokens=9).token_ids == result.token_ids
    assert pipeline.detokenize(pipeline.tokenize("añejo 🦊")) == "añejo 🦊"
    assert (
        pipeline.detokenize(np.array([], int)) == pipeline.detokenize(pipeline.tokenize("")) == ""
    )
    assert len(pipeline.tokenize("0123456789" * 100)) > pipeline.max_context


@pytest.mark.parametrize("ids", [[320], [-1], [1.5], "text", b"ab", None, [True]])
def test_detokenize_refuses_what_is_not_ids(pipeline, ids):
    with pytest.raises(PromptError, match="token id"):
        pipeline.detokenize(ids)


def test_score_is_within_a_thousandth_of_transformers(tiny_bundle, tiny_target):
    model = AutoModelForCausalLM.from_pretrained(tiny_target, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([TEXT])).logits[0, :-1].log_softmax(-1).numpy()
    with draftline.load(tiny_bundle("fp32"), threads=1) as pipeline:
        entries = pipeline.score(TEXT, logprobs=2)
    assert [entry.token_id for entry in entries] == TEXT[1:]
    for entry, row in zip(entries, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-3)
        assert list(entry.top.values()) == pytest.approx(np.sort(row)[:-3:-1], abs=1e-3)


def test_score_equals_the_logprobs_of_generating_whatever_is_cached(pipeline):
    prompt = pipeline.tokenize(STORY)
    result = pipeline.generate(prompt, max_tokens=150, logprobs=3, temperature=1)
    with ThreadPoolExecutor(3) as threads:
        scores = list(threads.map(pipeline.score, [prompt + result.token_ids] * 3, [3] * 3))
    assert all(entries[len(prompt) - 1 :] == result.logprobs for entries in scores)
    assert pipeline.score([5]) == [] and pipeline.score([5, 6])[0].top == {}


def test_score_holds_one_chunk_of_logits_at_a_time():
    vocab_size = 20_000
    target = ScriptedDevice(lambda tokens: np.zeros(vocab_size), page_size=32)
    tracemalloc.start()
    entries = byte_pipeline(target).score([1] * 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(entries) == 999 and peak < 0.03 * 1000 * vocab_size * 4


def test_score_refuses_bad_input(pipeline):
    with pytest.raises(PromptError, match=r"513 tokens.* 512"):
        pipeline.score([*TEXT, 5])
    with pytest.raises(PromptError, match="empty"):
        pipeline.score([])
    with pytest.raises(OptionError, match="logprobs") as refusal:
        pipeline.score([5, 6], logprobs=21)
    assert refusal.value.param == "logprobs"


def test_generate_many_keeps_the_order_and_batches(pipeline):
    plain = {"drafter": "none", "max_tokens": 128}
    expected = [pipeline.generate(prompt, **plain).token_ids for prompt in PROMPTS]
    passes = pipeline._engine.totals.passes
    results = pipeline.generate_many(iter(PROMPTS), **plain)
    assert [result.token_ids for result in results] == expected
    assert pipeline._engine.totals.passes - passes < 128 + 4
    assert pipeline.generate_many([]) == []


@pytest.mark.parametrize(
    ("prompts", "message"),
    [("text", "not str"), (STORY, r"prompts\[0\].*not dict"), (["a", ""], r"prompts\[1\].*empty")],
)
def test_generate_many_checks_every_prompt_before_any_work(pipeline, prompts, message):
    with pytest.raises(PromptError, match=message):
        pipeline.generate_many(prompts)
    assert pipeline._engine.totals.passes == 0


def test_threads_are_batched():
    def wait_for_all(rows):
        while len(pipeline._runner._watchers) < 4 and len(target.batches) == 1:
            time.sleep(0.001)
        return 0

    pipeline = byte_pipeline(target := ScriptedDevice(chaotic(), page_size=4, cost=wait_for_all))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: pipeline.generate([n], max_tokens=128), range(4)))
    assert max(target.batches) == 4 and len(target.batches) <= 128 + 1


def test_tasks_are_batched_and_give_the_same_ids(pipeline):
    async def read(prompt):
        async with pipeline.astream(prompt) as stream:
            ids = [chunk.token_id async for chunk in stream]
        assert stream.result.token_ids == ids
        return stream.result

    async def ask_all():
        return await asyncio.gather(*map(pipeline.agenerate, PROMPTS), *map(read, PROMPTS))

    results, totals = asyncio.run(ask_all()), pipeline._engine.totals
    assert totals.segments > totals.passes
    expected = [pipeline.generate(prompt).token_ids for prompt in PROMPTS]
    assert [result.token_ids for result in results] == expected * 2


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_a_task_cancels_its_request(streams):
    began, may_go_on = threading.Event(), threading.Event()

    def cost(rows):
        if len(target.batches) == 5:
            began.set()
            may_go_on.wait()
        return 0

    async def ask():
        if not streams:
            await pipeline.agenerate([1])
        async for _ in pipeline.astream([1]):
            pass

    async def cancel():
        task = asyncio.create_task(ask())
        await asyncio.to_thread(began.wait)
        task.cancel()
        await asyncio.wait([task])
        may_go_on.set()
        assert task.cancelled()
        await pipeline.agenerate([2], max_tokens=3)

    pipeline = byte_pipeline(target := ScriptedDevice(chaotic(), page_size=4, cost=cost))
    asyncio.run(cancel())
    assert target.batches == [1] * (5 + 3)
    assert_pages_returned(pipeline._engine)


def test_an_error_reaches_each_kind_of_caller_after_the_chunks_before_it():
    pipeline = byte_pipeline(ScriptedDevice(lambda t: [1, np.nan if len(t) > 3 else 0]))

    async def read(chunks):
        async for chunk in pipeline.astream([0]):
            chunks.append(chunk)

    chunks = []
    for call in (
        lambda: asyncio.run(pipeline.agenerate([0])),
        lambda: asyncio.run(read(chunks)),
        lambda: pipeline.generate_many([[0], [0, 0]]),
        lambda: pipeline.score([0] * 9),
    ):
        with pytest.raises(NumericalError):
            call()
    assert len(chunks) == 3


@pytest.mark.parametrize("page_size", [None, 4])
def test_an_unread_stream_holds_up_nobody_and_gives_its_pages_back(page_size):
    pipeline = byte_pipeline(ScriptedDevice(chaotic(), max_context=200, page_size=page_size))
    unread = pipeline.stream([1] * 100, max_tokens=None)
    first = next(unread)
    assert len(pipeline.generate([2] * 150, max_tokens=50).token_ids) == 50
    assert_pages_returned(pipeline._engine)
    ids = [chunk.token_id for chunk in (first, *unread)]
    assert ids == pipeline.generate([1] * 100, max_tokens=None).token_ids


def test_a_dropped_stream_is_forgotten():
    pipeline = byte_pipeline(target := ScriptedDevice(chaotic(), page_size=4))
    next(pipeline.stream([1]))
    gc.collect()
    pipeline.generate([2], max_tokens=3)
    assert target.batches == [1] * 4
    assert len(pipeline._engine.admission.take_arrivals()) == 1


def test_closing_the_pipeline_ends_the_requests_of_other_threads():
    began = threading.Event()
    target = ScriptedDevice(
        chaotic(), max_context=10**5, page_size=4, cost=lambda _: began.set() or 0
    )
    pipeline = byte_pipeline(target)
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(pipeline.generate, [1], max_tokens=None)
        began.wait()
        pipeline.close()
        with pytest.raises(DraftlineError, match="closed"):
            answer.result()


def test_a_program_may_exit_in_the_middle_of_an_answer(tiny_bundle):
    program = """import draftline, sys, threading
pipeline = draftline.load(sys.argv[1])
threading.Thread(target=pipeline.generate_many, args=([[5]] * 500,), daemon=True).start()
next(pipeline.stream([6]))"""
    done = subprocess.run([sys.executable, "-c", program, tiny_bundle()], capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("size", [3_000_000, "3MB", "3 mb", "2930KiB", "0.003G"])
def test_cache_memory_bounds_the_caches(tiny_bundle, size):
    with draftline.load(tiny_bundle(), cache_memory=size) as pipeline:
        arrays = [pair for device in pipeline._devices.values() for pair in device._memory.caches]
        assert 2_950_000 < sum(array.nbytes for pair in arrays for array in pair) <= 3_000_320


def test_the_kernels_take_a_longer_context_than_was_exported(
    tmp_path, tiny_bundle, tiny_target, tiny_draft, monkeypatch
):
    short = export(tmp_path / "short", tiny_target, tiny_draft, max_context=64)
    options = {"max_tokens": None, "logprobs": 1, "drafter": "model", "draft_length": 3}
    with draftline.load(short, max_context=512) as raised, draftline.load(tiny_bundle()) as whole:
        result, expected = (
            pipeline.generate(TEXT[:450], **options) for pipeline in (raised, whole)
        )
    assert result.logprobs == expected.logprobs and len(result.logprobs) == 62
    assert result.stats.accepted == expected.stats.accepted > 0
    monkeypatch.setenv("DRAFTLINE_KERNELS", "stock")
    with pytest.raises(
        OptionError, match="65 is above the bundle's 64, and only Draftline's kernels"
    ):
        draftline.load(short, max_context=65)
