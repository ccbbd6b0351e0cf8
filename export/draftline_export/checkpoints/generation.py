"""What a checkpoint's generation_config.json asks for."""

import logging

from draftline.bundle.manifest import GenerationInfo
from draftline.errors import OptionError
from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.sources import Source

_FILE = "generation_config.json"
_OFF_WHEN_EMPTY = """dola_layers encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id
    min_length min_new_tokens no_repeat_ngram_size penalty_alpha sequence_bias token_healing top_h
    watermarking_config"""
_OFF_AT_ONE = "encoder_repetition_penalty guidance_scale num_beams typical_p"
# Settings that change transformers' ids. Each is harmless when empty, or at the value given.
_UNAPPLIED: dict[str, int | None] = {
    **dict.fromkeys(_OFF_WHEN_EMPTY.split()),
    **dict.fromkeys(_OFF_AT_ONE.split(), 1),
}
_NO_TOP_K = (0, -1)  # transformers' spelling, and vLLM's

logger = logging.getLogger("draftline")


def read_generation(source: Source, vocab_size: int) -> GenerationInfo:
    """It names the settings that a bundle can't apply."""
    config = _stated_settings(source)
    ends, stops = (config.values.get(key) for key in ("eos_token_id", "stop_strings"))
    words = _bad_words(config)
    # transformers never bans an end token this way.
    banned = {w[0] for w in words if len(w) == 1} - set(ends if isinstance(ends, list) else [ends])
    top_k = config.get("top_k", int, 0)

    def number(key: str) -> float | None:
        return config.get(key, float) if config.has(key) else None

    generation = GenerationInfo(
        suppress_tokens=sorted(banned.union(config.listed("suppress_tokens", int))),
        begin_suppress_tokens=sorted(set(config.listed("begin_suppress_tokens", int))),
        stop_strings=[stops]
        if stops and type(stops) is str
        else config.listed("stop_strings", str),
        temperature=number("temperature") if config.get("do_sample", bool, True) else 0.0,
        top_k=None if top_k in _NO_TOP_K else top_k,
        top_p=number("top_p"),
        min_p=number("min_p"),
        repetition_penalty=number("repetition_penalty"),
    )
    try:
        generation.check(vocab_size)
    except OptionError as error:
        raise config.error(str(error)) from error

    unapplied = [key for key, off in _UNAPPLIED.items() if (config.values.get(key) or off) != off]
    if any(len(word) > 1 for word in words):
        unapplied.append("bad_words_ids of several tokens")
    if unapplied:
        logger.warning(
            "%s: the bundle doesn't apply %s, so transformers' default text can differ",
            *(config.where, ", ".join(unapplied)),
        )
    return generation


def _stated_settings(source: Source) -> Config:
    """As in transformers, config.json counts only where the file of their own is absent."""
    if (source.folder / _FILE).is_file():
        return Config(source.read_json(_FILE), f"{source.name}, {_FILE}")
    outer = Config(source.read_json("config.json"), f"{source.name}, config.json")
    stated = {key: value for key, value in outer.values.items() if value is not None}
    return Config({**outer.section("text_config").values, **stated}, outer.where)


def _bad_words(config: Config) -> list[list[int]]:
    words = config.values.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(
        isinstance(word, list) and all(type(token) is int for token in word) for word in words
    ):
        raise config.error("'bad_words_ids' must be a list of lists of token ids")
    return words
