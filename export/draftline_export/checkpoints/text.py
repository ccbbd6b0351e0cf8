"""A checkpoint's tokenizer, chat template and end tokens."""

import logging
from pathlib import Path

from draftline.bundle.manifest import TextInfo
from draftline.errors import ExportError
from draftline.text.chat import ChatTemplate
from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.sources import TOKENIZER, Source
from draftline_export.checkpoints.templates import TEMPLATE_FILES, as_one_template, read_templates
from draftline_export.checkpoints.tokenizer_settings import read_tokenizer

logger = logging.getLogger("draftline")


class TextFiles:
    def __init__(self, source: Source) -> None:
        self._source = source
        settings = source.read_json("tokenizer_config.json", required=False)
        self._template = as_one_template(read_templates(source))
        self._splits_special_tokens = settings.get("split_special_tokens")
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
        tokenizer, template = prefix + TOKENIZER, prefix + TEMPLATE_FILES["default"]
        (folder / tokenizer).write_bytes(self.tokenizer.to_str().encode())
        if self._template:
            (folder / template).write_bytes(self._template.encode())
        return TextInfo(
            tokenizer, template if self._template else None, self._special, self.end_tokens
        )

    def name_unapplied_settings(self) -> None:
        if self._splits_special_tokens:
            logger.warning(
                "%s, tokenizer_config.json: the bundle doesn't apply split_special_tokens, so a "
                "raw prompt that spells a special token gets other ids than in transformers",
                self._source.name,
            )

    def _find_end_tokens(self) -> list[int]:
        """Checkpoints disagree on where these belong, so every one that is named counts."""
        model, generation = (
            Config(self._source.read_json(name, required=False), f"{self._source.name}, {name}")
            for name in ("config.json", "generation_config.json")
        )
        ends = set()
        for config in (model, model.section("text_config"), generation):
            stated = config.values.get("eos_token_id")
            for token in stated if isinstance(stated, list) else [stated]:
                if token is not None and type(token) is not int:
                    raise config.error(f"eos_token_id holds {token!r}")
                ends.add(token)
        if "eos_token" in self._special:
            ends.add(self.tokenizer.token_to_id(self._special["eos_token"]))
        return sorted(token for token in ends if token is not None)
