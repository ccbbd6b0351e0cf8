"""A checkpoint's tokenizer, chat template and end tokens."""

import logging
from pathlib import Path
from typing import Any

from draftline.bundle.manifest import TextInfo
from draftline.errors import ExportError
from draftline.inputs.user_files import read_text
from draftline.text.chat import ChatTemplate
from draftline_export.checkpoints.sources import Source
from draftline_export.checkpoints.tokenizer_settings import read_tokenizer

_TOKENIZER = "tokenizer.json"
_TEMPLATE = "chat_template.jinja"
_TEMPLATE_FILES = {"default": _TEMPLATE, "tool_use": "additional_chat_templates/tool_use.jinja"}
_OFF_WHEN_EMPTY = """bad_words_ids begin_suppress_tokens do_sample exponential_decay_length_penalty
    forced_bos_token_id forced_eos_token_id min_length min_new_tokens no_repeat_ngram_size
    sequence_bias stop_strings suppress_tokens token_healing watermarking_config"""
# Settings that change transformers' ids. Each is harmless when empty, or at the value given.
_UNAPPLIED: dict[str, dict[str, object]] = {
    "generation_config.json": dict.fromkeys(_OFF_WHEN_EMPTY.split())
    | dict.fromkeys(("guidance_scale", "num_beams", "repetition_penalty"), 1),
    "tokenizer_config.json": {"split_special_tokens": None},
}

logger = logging.getLogger("draftline")


class TextFiles:
    def __init__(self, source: Source) -> None:
        self._source = source
        settings = source.read_json("tokenizer_config.json", required=False)
        self._template = self._find_template(settings)
        named = source.read_json("special_tokens_map.json", required=False) | settings
        contents = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in named.items()
            if key.endswith("_token")
        }
        self._special = {key: text for key, text in contents.items() if isinstance(text, str)}
        self.tokenizer = read_tokenizer(source, settings, list(self._special.values()))
        self._tokens = {index: token for token, index in self.tokenizer.get_vocab().items()}
        self.end_tokens = self._find_end_tokens()

    @property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate(self._template, self._special) if self._template else None

    def shares_ids_with(self, draft: "TextFiles") -> bool:
        """Ids that only one of the two defines are harmless: the draft never gets them right."""
        both = self._tokens.keys() & draft._tokens.keys()
        return all(self._tokens[index] == draft._tokens[index] for index in both)

    def check_can_be_translated(self) -> None:
        if (kind := type(self.tokenizer.model).__name__) != "BPE":
            raise ExportError(
                f"the tokenizers differ, and {self._source.name} has a {kind} one, where only BPE "
                "can be translated; choose a draft from the target's family"
            )

    def write(self, folder: Path, prefix: str = "") -> TextInfo:
        tokenizer, template = prefix + _TOKENIZER, prefix + _TEMPLATE
        (folder / tokenizer).write_bytes(self.tokenizer.to_str().encode())
        if self._template:
            (folder / template).write_bytes(self._template.encode())
        return TextInfo(
            tokenizer, template if self._template else None, self._special, self.end_tokens
        )

    def _find_template(self, settings: dict[str, Any]) -> str | None:
        processor = self._source.read_json("chat_template.json", required=False)
        named = settings.get("chat_template") or processor.get("chat_template")
        if isinstance(named, list):
            named = {e.get("name"): e.get("template") for e in named if isinstance(e, dict)}
        if not isinstance(named, dict):
            named = {"default": named}
        files = {name: self._source.folder / file for name, file in _TEMPLATE_FILES.items()}
        if files["default"].is_file():
            named = {n: read_text(path, ExportError) for n, path in files.items() if path.is_file()}
        default, for_tools = named.get("default"), named.get("tool_use")
        if not isinstance(default, str):
            return None
        if not isinstance(for_tools, str):
            return default
        # Jinja drops a template's last newline, and the plus signs keep all other white space.
        first, second = (text.removesuffix("\n") for text in (for_tools, default))
        return "{% if tools +%}" + first + "{%+ else +%}" + second + "{%+ endif %}"

    def name_unapplied_settings(self) -> None:
        for file, harmless in _UNAPPLIED.items():
            stated = self._source.read_json(file, required=False)
            if names := [n for n in harmless if stated.get(n) and stated[n] != harmless[n]]:
                logger.warning(
                    "%s, %s: the bundle doesn't apply %s, so transformers' default text can "
                    "differ; a request sets its own sampling, penalties, stops and biases",
                    *(self._source.name, file, ", ".join(names)),
                )

    def _find_end_tokens(self) -> list[int]:
        """Checkpoints disagree on where these belong, so every one that is named counts."""
        ends = set()
        for name in ("config.json", "generation_config.json"):
            stated = self._source.read_json(name, required=False).get("eos_token_id")
            for token in stated if isinstance(stated, list) else [stated]:
                if token is not None and type(token) is not int:
                    raise ExportError(f"{self._source.name}, {name}: eos_token_id holds {token!r}")
                ends.add(token)
        if "eos_token" in self._special:
            ends.add(self.tokenizer.token_to_id(self._special["eos_token"]))
        return sorted(token for token in ends if token is not None)
