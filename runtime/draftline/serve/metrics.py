"""What Prometheus scrapes. No label takes its value from a request."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from draftline.engine.engine import Engine
from draftline.engine.stats import Stats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_SPEEDS = (1, 2, 5, 10, 15, 20, 30, 40, 60, 80, 120, 160, 240, 480, 960)
_TOKENS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
_TOTALS = {
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens found in the cache",
    "new_tokens": "Tokens written",
    "rounds": "Rounds, summed over requests",
    "prefill_seconds": "Time in prefill",
    "decode_seconds": "Time in rounds",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(engine))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"draftline_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"draftline_{name}", meaning, buckets=buckets, registry=registry)

        self.queue_depth = Gauge("draftline_queue_depth", "Requests waiting", registry=registry)
        self.running = Gauge("draftline_running", "Requests being answered", registry=registry)
        self.requests = counter("requests", "Accepted requests that have ended", "outcome")
        self.refused = counter("refused", "Requests that were not accepted", "status")
        self.queue_seconds = histogram("queue_seconds", "The wait for the model", _SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "With the wait", _SECONDS)
        self._speed = histogram("decode_tokens_per_second", "Of each request", _SPEEDS)
        self._per_round = histogram("tokens_per_round", "Of each request", _TOKENS)
        self._totals = {name: counter(name, meaning) for name, meaning in _TOTALS.items()}
        self._drafted = counter("drafted_tokens", "Drafts that were verified", "drafter")
        self._accepted = counter("accepted_tokens", "Drafts that were accepted", "drafter")
        self._drafted_at = counter("drafted_by_position", "Rounds with a draft here", "position")
        self._accepted_at = counter("accepted_by_position", "Rounds that accepted it", "position")

    def record(self, stats: Stats) -> None:
        for name, total in self._totals.items():
            total.inc(getattr(stats, name))
        for drafter, count in stats.drafted_by_drafter.items():
            self._drafted.labels(drafter).inc(count)
            self._accepted.labels(drafter).inc(stats.accepted_by_drafter[drafter])
        for index, count in enumerate(stats.drafted_by_position):
            self._drafted_at.labels(index + 1).inc(count)
            self._accepted_at.labels(index + 1).inc(stats.accepted_by_position[index])
        if stats.rounds:
            self._speed.observe(stats.tokens_per_second)
            self._per_round.observe(stats.tokens_per_round)


class _EngineCollector(Collector):
    """The batch and the target's cache, read at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        totals, pool, pauses = self._engine.totals, self._engine.pool, self._engine.admission.pauses
        yield CounterMetricFamily("draftline_passes", "Passes of the target", totals.passes)
        yield CounterMetricFamily("draftline_pass_requests", "Requests in them", totals.segments)
        yield CounterMetricFamily("draftline_pass_rows", "Rows in them", totals.rows)
        yield CounterMetricFamily("draftline_pauses", "Requests paused for want of pages", pauses)
        cache = GaugeMetricFamily("draftline_cache_tokens", "The cache's room", labels=["state"])
        used, idle = pool.pages_in_use, pool.tree.idle_count
        pages = {"used": used, "idle": idle, "free": pool.device.limits.page_count - used - idle}
        for state, count in pages.items():
            cache.add_metric([state], count * pool.device.limits.page_size)
        yield cache
