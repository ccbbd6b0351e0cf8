"""What the exporter, the runtime and runtime/kernels must agree on."""

PAGE = 32
"""The positions in a page of the cache. Their keys are stored transposed together."""

MAX_HEAD_DIM = 512

UNEVEN_LEVELS = (-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28)
"""What each four-bit level of an uneven matrix stands for, in units of its block's scale."""

GATES = (None, "silu", "gelu_tanh")
"""A gated product's activations, by their numbers."""

ROW_OPERATIONS = (
    *("times_silu", "times_gelu_tanh", "times_sigmoid", "cap"),
    *("route", "route_renormalized", "combine", "spread"),
)
"""By their numbers. runtime/kernels/arithmetic.h says what each does."""

FLOAT_BLOCK = 32
"""Of a matrix in float32, whose levels are its values, and whose scales are unused."""

MAX_KEY_DIM, MAX_VALUE_DIM, VALUE_TILE = 128, 256, 32
"""Of a delta rule's heads."""

RECURRENT_INPUTS = ("history", "recurrent_states", "recurrent_logs")

MATRIX_TABLE_KEY = "draftline.matrices"
"""The graph's metadata entry that gives each matrix's shape and its offsets in the weights file."""

ROTATIONS_KEY = "draftline.rotations"
"""The entry that gives each rotary table's frequencies, and the inputs that take it."""


def cache_inputs(group: int) -> tuple[str, str]:
    """The keys and the values of the layers whose heads have one shape."""
    return (f"keys.{group}", f"values.{group}") if group else ("keys", "values")
