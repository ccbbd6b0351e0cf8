"""A short request during a long prefill, and eight users with one system prompt.

python benchmarks/sharing.py BUNDLE
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from draftline.api.loading import Loaded
from draftline_cli.arguments import add_bundle_arguments, load_bundle

LONG_TOKENS, SYSTEM_TOKENS, USERS = 3000, 1000, 8
DELAYS = (1, 3, 5, 7)
"""Seconds into the long prefill. The later ones meet its slowest chunks."""


def ledger(loaded: Loaded, owner: str, tokens: int) -> str:
    lines = (f"On day {day}, {owner} sold {day * 7 % 31} crates of pears." for day in range(tokens))
    return loaded.pipeline.detokenize(loaded.pipeline.tokenize(" ".join(lines))[:tokens])


def short_during_long(loaded: Loaded) -> None:
    pipeline = loaded.pipeline
    long = [{"role": "user", "content": ledger(loaded, "Ada", LONG_TOKENS)}]
    alone = pipeline.generate(long, max_tokens=1).stats
    print(
        f"a prompt of {alone.prompt_tokens} tokens prefills in {alone.prefill_seconds:.1f} s alone"
    )
    for delay in DELAYS:
        loaded.engine.forget_texts()
        with ThreadPoolExecutor(1) as other_user:
            pending = other_user.submit(pipeline.generate, long, max_tokens=1)
            time.sleep(delay)
            short = [{"role": "user", "content": "What is the capital of Peru?"}]
            wait = pipeline.generate(short, max_tokens=8).stats.first_token_seconds
            assert not pending.done(), "the prefill is too quick for this delay"
        share = wait / alone.prefill_seconds
        print(f"  sent {delay} s in, a first token takes {wait:.2f} s: {share:.1%}")


def one_system_prompt(loaded: Loaded) -> None:
    loaded.engine.forget_texts()
    system = {"role": "system", "content": ledger(loaded, "Bo", SYSTEM_TOKENS)}
    prompts = [
        [system, {"role": "user", "content": f"{n}: what of that day?"}] for n in range(USERS)
    ]
    stats = [result.stats for result in loaded.pipeline.generate_many(prompts, max_tokens=16)]
    sent = sum(each.prompt_tokens for each in stats)
    pool = loaded.engine.pool
    print(
        f"{USERS} users send {sent} tokens, of which {sent - sum(s.cached_tokens for s in stats)} "
        f"are computed; with the answers they fill {pool.tree.idle_count} pages of "
        f"{pool.device.limits.page_size}, and the last first token takes "
        f"{max(each.first_token_seconds for each in stats):.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_bundle_arguments(parser)
    loaded = load_bundle(parser.parse_args())
    with loaded.pipeline:
        short_during_long(loaded)
        one_system_prompt(loaded)


if __name__ == "__main__":
    main()
