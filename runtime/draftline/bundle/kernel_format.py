"""What the exporter, the runtime and runtime/kernels/kernels.h must agree on."""

KEY_BLOCK = 32
"""The keys of this many positions are stored transposed together."""

MAX_HEAD_DIM = 512

MATRIX_TABLE_KEY = "draftline.matrices"
"""The graph's metadata entry that gives each matrix's shape and its offsets in the weights file."""
