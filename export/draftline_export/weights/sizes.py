"""How many bytes weights take in a bundle."""

from functools import partial

from draftline_export.models.network import Network
from draftline_export.weights.quantize import choose_format

_FLOAT_BYTES = {"fp32": 4, "fp16": 2}
_SCALE_BYTES = 4


def matrix_bytes(
    outputs: int, inputs: int, precision: str, *, sensitive: bool = False, calibrated: bool = False
) -> int:
    if precision in _FLOAT_BYTES:
        return outputs * inputs * _FLOAT_BYTES[precision]
    form = choose_format(precision, inputs, sensitive=sensitive, calibrated=calibrated)
    return outputs * (form.row_bytes(inputs) + form.blocks(inputs) * _SCALE_BYTES)


def network_bytes(network: Network, precision: str, *, calibrated: bool = False) -> int:
    size = partial(matrix_bytes, calibrated=calibrated)
    return sum(
        size(m.rows, m.inputs, "fp32" if m.exact else precision, sensitive=m.sensitive)
        for m in network.matrices
    )
