"""What the stock graph and its device must agree on."""

_LONGEST_UNSPLIT_SUM = 128
_FEW_KEYS = 64


def blank_positions(head_dim: int) -> int:
    """How many unused positions lead the cache.

    ONNX Runtime sums a large head's scores in one run against a few keys, and in several against
    more, so a row would round by the length of its pass. Blanks ensure that keys are never few.
    """
    return _FEW_KEYS if head_dim > _LONGEST_UNSPLIT_SUM else 0
