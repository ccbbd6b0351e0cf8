"""Decoding's speed on a GPU that has no real weights, with a real pair's text and acceptance.

    python benchmarks/gpu_replay.py record BUNDLE PROMPTS answers.npz    # on any device
    python benchmarks/gpu_replay.py replay answers.npz [--target 8B]     # on the GPU

`record` keeps the target's greedy answers, and the draft's best tokens at each of their positions.
`replay` runs the real engine and every pass, on random weights in the pair's shapes, and then gives
the engine the recorded logits in place of the passes' own. A row off the answer's path gets those
of its position too. With real weights, use `draftline bench --device cuda` instead.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from draftline.api.loading import choose_settings, load_parts
from draftline.api.runner import Runner
from draftline.bundle.folder import open_bundle
from draftline.conversation.reader import AnswerReader
from draftline.devices.base import Finished, Limits, Output, Segment, Ticket
from draftline.devices.checks.reference_run import sequence_logits
from draftline.devices.cuda.arguments import MOST_SEGMENT_ROWS, TOP
from draftline.devices.cuda.device import CudaDevice
from draftline.devices.nvidia.driver import Gpu
from draftline.devices.nvidia.summary_logits import PassSummary
from draftline.drafters.lookup import LookupDrafter
from draftline.drafters.model import ModelDrafter
from draftline.engine.answer import Answer
from draftline.engine.engine import Engine
from draftline.engine.sequence import Sequence as Request
from draftline.engine.stats import Stats
from draftline.inputs.options import Options
from draftline.inputs.prompt_files import read_prompts
from draftline.sampling.sampler import Sampler
from draftline.system.machine import processor_name
from draftline.text.detokenizer import Detokenizer
from draftline.verify.gpu_report.random_models import DRAFT, LARGE, TARGET, random_model

LIMITS = Limits.paged(
    max_context=4096, page_count=160, max_rows=16, prefill_chunk=MOST_SEGMENT_ROWS
)
DRAFTERS = ("none", "lookup", "auto")
TARGETS = {shape.name: shape for shape in (TARGET, LARGE)}


def record(arguments: argparse.Namespace) -> None:
    bundle, arrays = open_bundle(arguments.bundle), {}
    loaded = load_parts(bundle, choose_settings(bundle))
    with loaded.pipeline as pipeline:
        for number, entry in enumerate(read_prompts(arguments.prompts)[: arguments.limit]):
            prompt = pipeline.tokenize([{"role": "user", "content": entry.text}])
            text = [*prompt, *pipeline.generate(prompt, max_tokens=128).token_ids]
            loaded.engine.forget_texts()
            logits = sequence_logits(loaded.devices["draft"], text[:-1], len(prompt) - 1)
            ids = np.argsort(-logits, kind="stable")[:, :TOP]
            best = np.take_along_axis(logits, ids, axis=1)
            arrays |= {f"text{number}": text, f"ids{number}": ids, f"logits{number}": best}
    np.savez_compressed(arguments.answers, **arrays)


class Replaying(CudaDevice):
    def recite(self, first_position: int, ids: np.ndarray, logits: np.ndarray) -> None:
        """The rows are those that predict each position from the first on."""
        count, self._first = len(ids), first_position
        whole = np.zeros(self.vocab_size, np.float32)
        summary = PassSummary(ids, logits, [0.0] * count, lambda row: whole, "", [-1] * count)
        self._recited = summary.rows(range(count))

    def submit(self, segments: Sequence[Segment]) -> Ticket:
        (output,), (segment,), positions = super().submit(segments).wait(), segments, []
        for parent in segment.parents:
            positions.append(positions[parent] + 1 if parent >= 0 else segment.start + 1)
        last = len(self._recited) - 1
        rows = [self._recited[min(positions[row] - self._first, last)] for row in segment.wanted]
        return Finished([Output(rows, output.hidden)])


def answer(engine: Engine, runner: Runner, text: list[int], start: int, drafter: str) -> Stats:
    options = Options(max_tokens=len(text) - start, drafter=drafter)
    sampler = Sampler(options, 0, start, engine.target.vocab_size)
    written = Answer(
        text[:start],
        options,
        Detokenizer(lambda ids: "", ()),
        (),
        LIMITS.max_context,
        AnswerReader(),
    )
    engine.forget_texts()
    runner.run_all([Request(written, sampler, engine.speculations.choose(options, sampler, None))])
    assert written.tokens == text
    return written.stats


def replay(arguments: argparse.Namespace) -> None:
    gpu, recorded = Gpu(), np.load(arguments.answers)
    target, draft = (
        Replaying(gpu, *random_model(shape, arguments.bits), "random", LIMITS, None)
        for shape in (TARGETS[arguments.target], DRAFT)
    )
    engine = Engine(target, [LookupDrafter(), ModelDrafter(draft)])
    totals = {drafter: Counter[str]() for drafter in DRAFTERS}
    with closing(target), closing(draft), closing(Runner(engine)) as runner:
        for number in range(len(recorded) // 3):
            text, ids = recorded[f"text{number}"], recorded[f"ids{number}"]
            start, ranks = len(text) - len(ids), np.zeros(ids.shape, np.float32) - np.arange(TOP)
            draft.recite(start, ids, recorded[f"logits{number}"])
            target.recite(start, text[start:, None].repeat(TOP, axis=1), ranks)
            for drafter in np.roll(DRAFTERS, number).tolist():
                stats = answer(engine, runner, text.tolist(), start, drafter).to_dict()
                totals[drafter].update({k: v for k, v in stats.items() if np.isscalar(v)})
    print(f"{arguments.target} in int{arguments.bits} on {gpu.name}, with {processor_name()}")
    plain_seconds = totals["none"]["decode_seconds"]
    for drafter, total in totals.items():
        tokens, seconds = total["new_tokens"], total["decode_seconds"]
        shares = (
            f"{part} {total[f'{part}_seconds'] / seconds:.0%}" for part in ("verify", "draft")
        )
        print(
            f"{drafter:7}{tokens / seconds:5.0f} tokens/s, {plain_seconds / seconds:.2f}x,",
            f"{tokens / total['rounds']:.2f} a round; {', '.join(shares)};",
            f"prefill {total['prompt_tokens'] / total['prefill_seconds']:.0f} tokens/s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording, replaying = commands.add_parser("record"), commands.add_parser("replay")
    for name in ("bundle", "prompts", "answers"):
        recording.add_argument(name, type=Path)
    recording.add_argument("--limit", type=int, default=24)
    recording.set_defaults(run=record)
    replaying.add_argument("answers", type=Path)
    replaying.add_argument("--target", choices=TARGETS, default=TARGET.name)
    replaying.add_argument("--bits", type=int, choices=(8, 4), default=8)
    replaying.set_defaults(run=replay)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
