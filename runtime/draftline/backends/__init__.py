"""Backends, each imported only when a bundle names its device."""

from importlib import import_module

from draftline.backends.base import Backend
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.errors import BundleError, needs_extra

# Each is also the name of a module here that has `open_backends`, and of the extra that it needs.
DEVICES = ("cpu", "cuda", "tensorrt")


def open_backends(bundle: Bundle, settings: Settings) -> dict[str, Backend]:
    """A backend for each of the bundle's models, by role."""
    device = bundle.manifest.device
    if device not in DEVICES:
        raise BundleError(
            f"{bundle.folder} is for device '{device}', and this Draftline runs on "
            f"{', '.join(DEVICES)}; upgrade Draftline, or export again"
        )
    with needs_extra(device):
        module = import_module(f"{__name__}.{device}")
    backends: dict[str, Backend] = module.open_backends(bundle, settings)
    return backends
