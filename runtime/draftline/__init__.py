"""Speculative decoding for edge hardware: the same tokens, sooner."""

from draftline.api.loading import load
from draftline.api.pipeline import Pipeline
from draftline.api.stream import Stream
from draftline.engine.results import Chunk, Logprob, Result
from draftline.engine.stats import Stats
from draftline.errors import (
    BundleError,
    DeviceError,
    DraftlineError,
    ExportError,
    NumericalError,
    OptionError,
    PromptError,
)
from draftline.inputs.options import Options

__all__ = [
    "BundleError",
    "Chunk",
    "DeviceError",
    "DraftlineError",
    "ExportError",
    "Logprob",
    "NumericalError",
    "OptionError",
    "Options",
    "Pipeline",
    "PromptError",
    "Result",
    "Stats",
    "Stream",
    "load",
]
