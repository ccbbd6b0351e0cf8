"""The time of a pass by width and context, and plain decoding against the memory bandwidth.

python benchmarks/pass_cost.py BUNDLE
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from statistics import median
from time import perf_counter

import numpy as np

from draftline.backends.base import Backend, Segment
from draftline.backends.reference_run import Trail, first_pages, sequence_logits
from draftline.cli.arguments import add_bundle_arguments, load_bundle
from draftline.system.machine import processor_name, usable_cores

WIDTHS = (1, 2, 4, 8, 12, 16, 32)
CONTEXTS = (128, 900)
REPEATS = 15
STREAMED_BYTES = 2 * 10**9


def timed(action: Callable[[], object]) -> float:
    began = perf_counter()
    action()
    return perf_counter() - began


def run_chain(trail: Trail, backend: Backend, context: int, width: int) -> None:
    """A recurrent model first replays the last pass, all of which counts as accepted."""
    tokens = np.random.default_rng(width).integers(1000, size=width).tolist()
    trail.forward(chain := Segment.chain(first_pages(backend), context, tokens, range(width)))
    trail.keep(chain, range(width))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_bundle_arguments(parser)
    arguments = parser.parse_args()
    loaded = load_bundle(arguments)
    for backend in loaded.backends.values():
        sequence_logits(backend, list(range(max(CONTEXTS) + 1)), first=max(CONTEXTS))
    threads = arguments.threads or usable_cores()
    shares = np.array_split(np.ones(STREAMED_BYTES // 8, np.int64), threads)

    times: dict[tuple[str, int, int], list[float]] = defaultdict(list)
    trails = {role: Trail(backend) for role, backend in loaded.backends.items()}
    for _, context, width in product(range(REPEATS), CONTEXTS, WIDTHS):
        for role, backend in loaded.backends.items():
            times[role, context, width].append(
                timed(partial(run_chain, trails[role], backend, context, width))
            )

    bandwidths, token_rates = [], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(REPEATS):
            bandwidths.append(STREAMED_BYTES / timed(lambda: list(pool.map(np.max, shares))))
            plain = loaded.pipeline.generate([1] * min(CONTEXTS), max_tokens=8, drafter="none")
            token_rates.append(plain.stats.tokens_per_second)

    print(f"{processor_name()}; {loaded.backends['target'].description}")
    print(f"{'median ms by width':22}", *(f"{width:6}" for width in WIDTHS), "  8 over 1")
    for role in loaded.backends:
        for context in CONTEXTS:
            by_width = (f"{1e3 * median(times[role, context, width]):6.1f}" for width in WIDTHS)
            ratio = median(np.divide(times[role, context, 8], times[role, context, 1]))
            print(f"{f'{role}, context {context}':22}", *by_width, f"{ratio:9.2f}x")

    # The packed matrices, which hold their scales in half the bytes of the weights file.
    weights = loaded.backends["target"].streamed_bytes
    read, bandwidth = weights * median(token_rates), median(bandwidths)
    print(
        f"plain decoding reads its weights at {read / 1e9:.1f} GB/s: "
        f"{read / bandwidth:.0%} of the {bandwidth / 1e9:.1f} GB/s of a bare read"
    )


if __name__ == "__main__":
    main()
