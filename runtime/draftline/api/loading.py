"""From a bundle's folder to a pipeline."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from draftline.api.pipeline import Pipeline
from draftline.backends import open_backends
from draftline.backends.base import Backend
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle, open_bundle
from draftline.drafters import create_drafters
from draftline.drafters.target_states import RecordedTarget
from draftline.engine.decoder import Decoder
from draftline.errors import OptionError
from draftline.inputs.validation import check_integer
from draftline.system.machine import usable_cores
from draftline.text.tokenizer import Tokenizer
from draftline.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Loaded:
    """A pipeline and its parts, for the package's own commands."""

    bundle: Bundle
    tokenizer: Tokenizer
    backends: dict[str, Backend]
    decoder: Decoder
    pipeline: Pipeline
    vocabulary: Vocabulary


def load(
    bundle: str | PathLike[str],
    *,
    threads: int | None = None,
    max_context: int | None = None,
    cache_slots: int = 1,
    engine_cache: str | PathLike[str] | None = None,
) -> Pipeline:
    """Loads a bundle's models, and allocates their caches.

    `threads` defaults to the cores that this process may use, and `max_context` to the bundle's.
    Each of `cache_slots` keeps one conversation warm. `engine_cache` is the folder for engines
    that a device builds.
    """
    opened = open_bundle(bundle)
    settings = choose_settings(opened, threads, max_context, cache_slots, engine_cache)
    return load_parts(opened, settings).pipeline


def choose_settings(
    bundle: Bundle,
    threads: int | None = None,
    max_context: int | None = None,
    cache_slots: int = 1,
    engine_cache: str | PathLike[str] | None = None,
) -> Settings:
    exported = bundle.manifest.models["target"].max_context
    context = exported if max_context is None else check_integer("max_context", max_context, 2)
    if context > exported:
        raise OptionError(
            f"max_context {context} is above the bundle's {exported}; "
            "export again with a larger --max-context"
        )
    return Settings(
        threads=usable_cores() if threads is None else check_integer("threads", threads, 1, 1024),
        max_context=context,
        slots=check_integer("cache_slots", cache_slots, 1),
        engine_cache=None if engine_cache is None else Path(engine_cache),
    )


def load_parts(bundle: Bundle, settings: Settings) -> Loaded:
    tokenizer = Tokenizer(bundle)
    backends = open_backends(bundle, settings)
    target = RecordedTarget(backends["target"], bundle.manifest.models["target"].taps)
    decoder = Decoder(target, create_drafters(bundle, backends, target))
    path = bundle.folder / bundle.manifest.text.tokenizer
    vocabulary = Vocabulary(path, backends["target"].vocab_size, tokenizer.end_tokens)
    pipeline = Pipeline(tokenizer, decoder, backends, vocabulary)
    return Loaded(bundle, tokenizer, backends, decoder, pipeline, vocabulary)
