"""Holds a freshly loaded model against the bundle's reference logits, and against itself.

An engine can build cleanly and still produce garbage, and the check takes only a few passes.
"""

from collections.abc import Iterable

import numpy as np

from draftline.arrays import Floats, top_ids
from draftline.bundle.folder import Bundle
from draftline.bundle.reference import KL_LIMITS, Reference, log_softmax, mean_kl
from draftline.devices.base import Device, Segment
from draftline.devices.checks.reference_run import distance_of, first_pages, stacked
from draftline.errors import DeviceError, NumericalError

_ADVICE = "export it at a higher precision, or try another version of the GPU's libraries"
_PROBE_ROWS = 8
_LOGPROB_ERROR = 0.01


class RefusedModelError(DeviceError):
    """The model loaded, and then failed to run or gave wrong logits."""


def validate(device: Device, bundle: Bundle, role: str, spans: Iterable[int] = ()) -> None:
    model = bundle.manifest.models[role]
    reference = Reference.read(bundle.folder / model.reference.file)
    subject = f"the {role} model ({device.description})"
    try:
        fault = _distance_fault(device, reference, model.precision)
        fault = fault or _shape_fault(device, reference, spans)
    except NumericalError as error:
        raise RefusedModelError(
            f"{subject} gives NaN or infinite logits on the bundle's reference text, most likely "
            "because its activations overflow float16; export it with --device cpu"
        ) from error
    except DeviceError as error:
        raise RefusedModelError(str(error)) from error
    if fault:
        raise RefusedModelError(f"{subject} {fault}; {_ADVICE}")


def _distance_fault(device: Device, reference: Reference, precision: str) -> str | None:
    # Where the weights' own error is known, only the arithmetic's is allowed for.
    expected, kind = (reference.rounded, "fp16") if reference.rounded else (reference, precision)
    kl = max(distance_of(device, expected, winding=winding).kl for winding in (False, True))
    if kl <= KL_LIMITS[kind]:
        return None
    return (
        f"is too far from the bundle's reference logits: KL {kl:.2g}, where the limit for "
        f"{precision} is {KL_LIMITS[kind]:g}"
    )


def _shape_fault(device: Device, reference: Reference, spans: Iterable[int]) -> str | None:
    """A GPU chooses other kernels for one row, and for each span of the cache that it reads."""
    context = device.limits.max_context
    most = min(_PROBE_ROWS, device.limits.max_rows, context, len(reference.tokens))
    # A head's rows may see each other, so its widths have no common result.
    first_results: dict[int, Floats] = {}
    for span in spans or [context]:
        for rows in (most, 1):
            states = None if reference.states is None else reference.states[:rows]
            tokens = reference.tokens[:rows].tolist()
            segment = Segment.chain(first_pages(device), 0, tokens, range(rows), states)
            (output,) = device.submit([segment]).wait()
            logprobs = log_softmax(logits := stacked(output))
            for row, whole, exact in zip(output.logits, logits, logprobs, strict=True):
                ids, best = row.top(2)
                right = np.array_equal(ids, top_ids(whole, 2)) and np.array_equal(best, whole[ids])
                if not (right and abs(row.logprob(int(ids[0])) - exact[ids[0]]) < _LOGPROB_ERROR):
                    return f"misreports its best tokens, at {rows} rows over {span} positions"
            expected = first_results.setdefault(most if states is None else rows, logprobs)[:rows]
            if mean_kl(expected, logprobs) > KL_LIMITS["fp16"]:
                return f"gives other logits at {rows} rows over {span} positions"
    return None
