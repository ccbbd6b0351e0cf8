"""Reads text files as people's editors save them."""

import codecs
from pathlib import Path

from draftline.errors import DraftlineError


def read_text(path: Path, failure: type[DraftlineError]) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Every kind of line ending becomes "\\n"."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise failure(f"can't read {path}: {error.strerror}") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise failure(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from error
    # Files that were joined end to end keep their byte-order marks.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise failure(f"{path}, line {line}: a NUL byte isn't text; save the file as UTF-8")
    return text
