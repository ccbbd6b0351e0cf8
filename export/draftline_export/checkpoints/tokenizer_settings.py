"""Folds tokenizer_config.json into the tokenizer as transformers does, once, at export."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from draftline.errors import ExportError
from draftline.inputs.user_files import read_text
from draftline_export.checkpoints.sources import Source

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_LEVEL = ("GPT2Tokenizer", "GPTNeoXTokenizer")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# transformers takes these models' tokenizer.json as it is, whatever class their config names.
_TAKEN_AS_SAVED = ("mistral", "ministral", "phi3")


def read_tokenizer(source: Source, settings: dict[str, Any], named: list[str]) -> Any:
    """`named` holds the tokens that have a role, such as the end token."""
    path = source.require("tokenizer.json")
    content = read_text(path, ExportError)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise ExportError(f"can't read {path}: {error}; download it again") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if source.read_json("config.json").get("model_type") not in _TAKEN_AS_SAVED:
        _apply_class(tokenizer, settings)
    try:
        if "added_tokens_decoder" not in settings:
            _add_older_tokens(
                tokenizer, source.read_json("added_tokens.json", required=False), named
            )
        _add_tokens(tokenizer, settings, named)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ExportError(
            f"{source.name}, tokenizer_config.json or added_tokens.json: "
            f"an added token is malformed ({error!r})"
        ) from error
    return tokenizer


def _apply_class(tokenizer: Any, settings: dict[str, Any]) -> None:
    """Where a text gains a leading space is up to the settings, not to tokenizer.json."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix = settings.get("add_prefix_space")
    if kind == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [] if prefix is False else [decoders.Strip(" ", left=1)]
        tokenizer.decoder = decoders.Sequence(steps + strip)
    elif kind in _BYTE_LEVEL and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = bool(prefix)


def _add_older_tokens(tokenizer: Any, ids: dict[str, int], named: list[str]) -> None:
    for content in sorted(ids, key=ids.__getitem__):
        if tokenizer.token_to_id(content) is None:
            special = content in named
            tokenizer.add_tokens([AddedToken(content, special=special, normalized=not special)])


def _add_tokens(tokenizer: Any, settings: dict[str, Any], named: list[str]) -> None:
    """Fine-tuning often adds tokens to the settings alone."""
    stated = settings.get("added_tokens_decoder") or {}
    for index in sorted(stated, key=int):
        flags = {flag: stated[index][flag] for flag in _TOKEN_FLAGS if flag in stated[index]}
        flags["special"] = flags.get("special") or stated[index]["content"] in named
        tokenizer.add_tokens([AddedToken(stated[index]["content"], **flags)])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token in [*named, *(extra.values() if isinstance(extra, dict) else extra)]:
        content = token if isinstance(token, str) else token["content"]
        if content not in added:
            tokenizer.add_special_tokens([AddedToken(content, special=True, normalized=False)])
