"""What the exporter, the runtime and runtime/kernels must agree on."""

PAGE = 32
"""The positions in a page of the cache. Their keys are stored transposed together."""

MAX_HEAD_DIM = 512

UNEVEN_LEVELS = (-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28)
"""What each four-bit level of an uneven matrix stands for, in units of its block's scale."""

GATES = (None, "silu", "gelu_tanh")
"""A gated product's activations, by their numbers."""

MATRIX_TABLE_KEY = "draftline.matrices"
"""The graph's metadata entry that gives each matrix's shape and its offsets in the weights file."""

ROTATIONS_KEY = "draftline.rotations"
"""The entry that gives each rotary table's frequencies, and the inputs that take it."""
