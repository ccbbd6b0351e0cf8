"""A checkpoint's tokenizer, chat template and end tokens."""

from pathlib import Path
from typing import Any

from draftline.bundle.manifest import TextInfo
from draftline.errors import ExportError
from draftline.inputs.user_files import read_text
from draftline_export.checkpoints.sources import Source
from draftline_export.checkpoints.tokenizer_settings import read_tokenizer

_TOKENIZER = "tokenizer.json"
_TEMPLATE = "chat_template.jinja"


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

    def check_pairs_with(self, draft: "TextFiles") -> None:
        """Ids that only one of the two defines are harmless: the draft never gets them right."""
        for index in sorted(self._tokens.keys() & draft._tokens.keys()):
            if self._tokens[index] != draft._tokens[index]:
                raise ExportError(
                    f"the tokenizers differ: id {index} is {self._tokens[index]!r} in "
                    f"{self._source.name} and {draft._tokens[index]!r} in {draft._source.name}; "
                    "choose a draft from the target's family"
                )

    def write(self, folder: Path) -> TextInfo:
        (folder / _TOKENIZER).write_bytes(self.tokenizer.to_str().encode())
        if self._template:
            (folder / _TEMPLATE).write_bytes(self._template.encode())
        template = _TEMPLATE if self._template else None
        return TextInfo(_TOKENIZER, template, self._special, self.end_tokens)

    def _find_template(self, settings: dict[str, Any]) -> str | None:
        if (path := self._source.folder / _TEMPLATE).is_file():
            return read_text(path, ExportError)
        processor = self._source.read_json("chat_template.json", required=False)
        template = settings.get("chat_template") or processor.get("chat_template")
        if isinstance(template, list):
            entries = (entry for entry in template if isinstance(entry, dict))
            template = {entry.get("name"): entry.get("template") for entry in entries}
        if isinstance(template, dict):
            template = template.get("default")
        return template if isinstance(template, str) else None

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
