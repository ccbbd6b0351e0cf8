"""What the exporter, the runtime and runtime/kernels must agree on."""

PAGE = 32
"""The positions in a page of the cache. Their keys are stored transposed together."""

MAX_HEAD_DIM = 512

GATES = (None, "silu", "gelu_tanh")
"""A gated product's activations, by their numbers."""

MATRIX_TABLE_KEY = "draftline.matrices"
"""The graph's metadata entry that gives each matrix's shape and its offsets in the weights file."""

ROTATIONS_KEY = "draftline.rotations"
"""The entry that gives each rotary table's frequencies, and the inputs that take it."""
