"""Backends, each imported only when a bundle runs on it."""

from importlib import import_module

from draftline.backends.base import Backend
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.errors import BundleError, OptionError, needs_extra

DEVICES = ("cpu", "cuda", "tensorrt")

# From a bundle's device and the one that runs it, to an extra and a module with `open_backends`.
_ROUTES = {
    ("cpu", "cpu"): ("cpu", "cpu.opening"),
    ("cpu", "cuda"): ("gpu", "gpu_kernels.opening"),
    ("cuda", "cuda"): ("cuda", "cuda"),
    ("tensorrt", "tensorrt"): ("tensorrt", "tensorrt"),
}


def choose_device(bundle: Bundle, device: str | None) -> str:
    own = bundle.manifest.device
    if own not in DEVICES:
        raise BundleError(
            f"{bundle.folder} is for device '{own}', and this Draftline runs on "
            f"{', '.join(DEVICES)}; upgrade Draftline, or export again"
        )
    if device is not None and (own, device) not in _ROUTES:
        usable = " or ".join(f"'{runs_on}'" for made_for, runs_on in _ROUTES if made_for == own)
        raise OptionError(
            f"{bundle.folder} was exported for '{own}', so its device can be {usable}, and not "
            f"'{device}'; export it again with --device {device}",
            "device",
        )
    return device or own


def open_backends(bundle: Bundle, settings: Settings) -> dict[str, Backend]:
    """A backend for each of the bundle's models, by role."""
    extra, name = _ROUTES[bundle.manifest.device, choose_device(bundle, settings.device)]
    with needs_extra(extra):
        module = import_module(f"{__name__}.{name}")
    backends: dict[str, Backend] = module.open_backends(bundle, settings)
    return backends
