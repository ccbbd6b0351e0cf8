"""A bundle's tokenizer, chat template and end tokens."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import tokenizers

from draftline.bundle.folder import Bundle
from draftline.errors import BundleError, PromptError
from draftline.text.chat import ChatTemplate, Message

Prompt = str | Sequence[int] | Sequence[Message]


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        text = bundle.manifest.text
        path = bundle.folder / text.tokenizer
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise BundleError(f"can't read {path}: {error}") from error
        # A tokenizer.json can ask for both, and they would change a prompt silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._vocab_size = bundle.manifest.models["target"].vocab_size
        self.end_tokens = frozenset(text.end_tokens)
        self.template: ChatTemplate | None = None
        if text.chat_template:
            source = (bundle.folder / text.chat_template).read_bytes().decode()
            self.template = ChatTemplate(source, text.special_tokens)

    def encode_prompt(self, prompt: Prompt, *, may_be_empty: bool = False) -> list[int]:
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if isinstance(items, str):
            ids = self.encode(items, add_special_tokens=True)
        elif not isinstance(items, Sequence) or isinstance(items, bytes | bytearray):
            raise PromptError(
                "a prompt is a string, a list of chat messages or a list of token ids, "
                f"not {type(prompt).__name__}"
            )
        else:
            ids = self.encode_chat(items) if is_chat(items) else list(items)
        if not (ids or may_be_empty):
            raise PromptError("the prompt is empty")
        return self.check_ids(ids)

    def check_ids(self, ids: Iterable[int]) -> list[int]:
        if isinstance(ids, bytes | bytearray) or not isinstance(ids, Iterable):
            raise PromptError(f"token ids come in a list, not as {type(ids).__name__}")
        ids = list(ids)
        for token in ids:
            whole = type(token) is int or (isinstance(token, Integral) and type(token) is not bool)
            if not whole or not 0 <= token < self._vocab_size:
                raise PromptError(
                    f"the prompt holds {token!r:.60}, which is not a token id "
                    f"from 0 to {self._vocab_size - 1}"
                )
        return [int(token) for token in ids]

    def encode_chat(self, messages: Sequence[Message], **variables: object) -> list[int]:
        if self.template is None:
            raise PromptError(
                "this model has no chat template; pass a raw string, or --raw on the command line"
            )
        # The template prints the special tokens itself.
        return self.encode(self.template.render(messages, **variables), add_special_tokens=False)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens give no text."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
