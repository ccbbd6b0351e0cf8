"""How often a draft model's first choice is its target's, before and after distillation.

    python benchmarks/agreement.py BUNDLE_BEFORE BUNDLE_AFTER

Both drafts read the same greedy answers, so the difference is paired. Its error is over prompts.
"""

import argparse
from pathlib import Path

import numpy as np

from draftline.api.loading import choose_settings, load_parts
from draftline.bundle.folder import open_bundle
from draftline.devices.checks.reference_run import sequence_logits
from draftline.inputs.prompt_files import read_prompts

UNSEEN_PROMPTS = Path(__file__).with_name("unseen_prompts.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs=2, type=open_bundle, metavar="BUNDLE")
    parser.add_argument("--prompts", type=Path, default=UNSEEN_PROMPTS)
    arguments = parser.parse_args()
    sides = [load_parts(bundle, choose_settings(bundle)) for bundle in arguments.bundles]
    counts = []
    for entry in read_prompts(arguments.prompts):
        prompt = sides[0].tokenizer.encode_prompt([{"role": "user", "content": entry.text}])
        answer = sides[0].pipeline.generate(prompt, drafter="lookup", max_tokens=128).token_ids
        text, first = prompt + answer[:-1], len(prompt) - 1
        choices = [sequence_logits(side.devices["draft"], text, first).argmax(1) for side in sides]
        counts.append([len(answer), *((each == answer).sum() for each in choices)])

    tokens, before, after = np.array(counts).T
    gain = (after - before).sum() / tokens.sum()
    error = np.linalg.norm(after - before - gain * tokens) / tokens.sum()
    print(
        f"{before.sum() / tokens.sum():.1%} before and {after.sum() / tokens.sum():.1%} after, on "
        f"{tokens.sum()} tokens: {100 * gain:+.1f} points, standard error {100 * error:.1f}"
    )


if __name__ == "__main__":
    main()
