"""Tokens per round of each head in a bundle, beside a bigram table counted from its training text.

    python benchmarks/drafters.py BUNDLE BUNDLE.training/answers-KEY

Every round verifies 7 greedy drafts, as a chain or as a tree, so no timing affects the figures.
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from draftline.api.loading import Loaded, choose_settings, load_parts
from draftline.bundle.folder import open_bundle
from draftline.cache.pool import Cache
from draftline.engine.results import Result
from draftline.inputs.prompt_files import read_prompts
from draftline.planning.drafter import Session
from draftline.planning.passes import Steps
from draftline.planning.tree import Node, Tree
from draftline_export.training.corpus import Corpus

DRAFTS = 7
UNSEEN_PROMPTS = Path(__file__).with_name("unseen_prompts.jsonl")


class BigramDrafter(Session):
    """Witten-Bell smoothing gives a rare token's spare places to the commonest tokens."""

    name = "bigram"
    pool = None

    def __init__(self, corpus: Corpus) -> None:
        self._following: dict[int, Counter[int]] = defaultdict(Counter)
        overall = Counter[int]()
        for answer in corpus.answers:
            written = slice(answer.prompt_length - 1, None)
            text = [*answer.tokens[written].tolist(), int(answer.ids[-1, 0])]
            overall.update(text[1:])
            for before, token in pairwise(text):
                self._following[before][token] += 1
        self._common = {token: n / overall.total() for token, n in overall.most_common(DRAFTS)}

    def open(self, tokens: list[int], target: Cache) -> Session:
        return self

    def frontier(self, tree: Tree) -> list[Node]:
        return tree.open_nodes(self.name)

    def extend(self, tree: Tree, frontier: list[Node]) -> Steps:
        for node in frontier:
            counts = self._following[node.token]
            spare = len(counts) or 1
            weights = counts + Counter({token: spare * p for token, p in self._common.items()})
            total = counts.total() + spare
            tree.propose(node, self.name, {t: w / total for t, w in weights.most_common(DRAFTS)})
        yield from ()


def decode(loaded: Loaded, prompt: str, drafter: str, branches: bool) -> Result:
    speculations, chat = loaded.engine.speculations, [{"role": "user", "content": prompt}]
    choose = speculations.choose
    with patch.object(speculations, "choose", lambda *a: replace(choose(*a), branches=branches)):
        return loaded.pipeline.generate(chat, drafter=drafter, draft_length=DRAFTS, max_tokens=128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("answers", type=Path)
    parser.add_argument("--prompts", type=Path, default=UNSEEN_PROMPTS)
    parser.add_argument("--drafter", action="append", help="default: each one")
    arguments = parser.parse_args()
    bundle, corpus = open_bundle(arguments.bundle), Corpus(arguments.answers)
    loaded = load_parts(bundle, choose_settings(bundle))
    loaded.engine.drafters["bigram"] = BigramDrafter(corpus)
    names = arguments.drafter or loaded.engine.drafters
    runs: dict[tuple[str, bool], list[Result]] = defaultdict(list)
    for entry in read_prompts(arguments.prompts):
        for name in names:
            for branches in (False, True):
                runs[name, branches].append(decode(loaded, entry.text, name, branches))

    texts = {tuple(tuple(result.token_ids) for result in results) for results in runs.values()}
    print(f"{corpus.written_tokens} training tokens; the same ids in every mode: {len(texts) == 1}")
    for (name, branches), results in runs.items():
        stats = [result.stats for result in results]
        tokens, rounds = sum(s.new_tokens for s in stats), sum(s.rounds for s in stats)
        first = sum(sum(s.accepted_by_position[:1]) for s in stats)
        print(
            f"{name:8} {'tree' if branches else 'chain':5} {tokens / rounds:.3f} tokens per round, "
            f"and {first / rounds:.1%} of rounds accept a draft ({tokens} tokens)"
        )


if __name__ == "__main__":
    main()
