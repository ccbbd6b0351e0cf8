"""The package's error types. Each message gives the cause, and the remedy where there is one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class DraftlineError(Exception):
    """The base of every error that Draftline raises on purpose."""


class OptionError(DraftlineError, ValueError):
    """An option is unknown, of the wrong type or out of range. `param` names it, where known."""

    def __init__(self, message: str = "", param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptError(DraftlineError, ValueError):
    """A prompt is malformed, empty or too long."""


class BundleError(DraftlineError):
    """A bundle is missing, damaged or of a newer format."""


class DeviceError(DraftlineError):
    """The machine lacks a library, a device or memory, or a pass failed on it."""


class NumericalError(DraftlineError):
    """A model produced NaN or infinite logits."""


class ExportError(DraftlineError):
    """A recipe or checkpoint can't be exported."""


class TrainingError(DraftlineError):
    """A drafter can't be trained as asked."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or all of them."""
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into the command that fixes it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"{error.name} is not installed; install Draftline with its '{extra}' extra, "
            f"as in: pip install '.[{extra}]'"
        ) from error
