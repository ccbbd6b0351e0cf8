"""Holds a freshly loaded model against the bundle's reference logits.

An engine can build cleanly and still produce garbage, and the check takes only a few passes.
"""

from draftline.backends.base import Backend
from draftline.backends.reference_run import distance_of
from draftline.bundle.folder import Bundle
from draftline.bundle.reference import KL_LIMITS, Reference
from draftline.errors import DeviceError, NumericalError


class RefusedModelError(DeviceError):
    """The model loaded, and then failed to run or gave wrong logits."""


def validate(backend: Backend, bundle: Bundle, role: str) -> None:
    model = bundle.manifest.models[role]
    reference = Reference.read(bundle.folder / model.reference.file)
    subject, limit = f"the {role} model ({backend.description})", KL_LIMITS[model.precision]
    try:
        kl = max(distance_of(backend, reference, winding=w).kl for w in (False, True))
    except NumericalError as error:
        raise RefusedModelError(
            f"{subject} gives NaN or infinite logits on the bundle's reference text, most likely "
            "because its activations overflow float16; export it with --device cpu"
        ) from error
    except DeviceError as error:
        raise RefusedModelError(str(error)) from error
    if kl > limit:
        raise RefusedModelError(
            f"{subject} is too far from the bundle's reference logits: KL {kl:.2g}, where the "
            f"limit for {model.precision} is {limit:g}; export it at a higher precision, or "
            "try another version of the GPU's libraries"
        )
