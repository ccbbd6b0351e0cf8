"""What the exporter and the GPU devices agree on. docs/tensorrt.md has the graphs."""

PORTABLE, FUSED = "portable", "fused"
"""The two TensorRT graphs."""

WINDOW_KEY = "draftline.window"
"""In the metadata of a cuda graph that has a sliding window."""

_TOP_TOKENS = 32
_CAPACITY_STEP = 128


def cache_capacity(context: int) -> int:
    """A TensorRT cache's positions. Rounding up keeps each head's address aligned."""
    return -(-context // _CAPACITY_STEP) * _CAPACITY_STEP


def top_count(vocab_size: int) -> int:
    """How many of each row's best tokens a graph returns."""
    return min(_TOP_TOKENS, vocab_size)


def cache_names(layer: int) -> tuple[str, str]:
    return f"keys.{layer}", f"values.{layer}"


def updated(cache_name: str) -> str:
    """The output that shares a cache input's memory."""
    return f"updated_{cache_name}"
