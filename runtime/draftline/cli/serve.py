"""Serve a bundle through OpenAI's API, with a chat page."""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

from draftline.cli.arguments import add_bundle_arguments, add_cache_arguments, load_bundle
from draftline.errors import OptionError, needs_extra
from draftline.inputs.user_files import read_text
from draftline.inputs.validation import check_integer

_KEY_VARIABLE = "DRAFTLINE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser)
    add_cache_arguments(parser)
    add = parser.add_argument_group("service").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 picks a free one; default: %(default)s")
    add(
        "--max-queue",
        type=int,
        default=32,
        metavar="N",
        help="requests beside the first; default: 32",
    )
    add("--api-key-file", type=Path, metavar="FILE", help=f"or set {_KEY_VARIABLE}")
    add("--model-name", metavar="NAME", help="for /v1/models; default: the checkpoint's")


def run(arguments: argparse.Namespace) -> int:
    with needs_extra("serve"):
        from draftline.serve.model import ServedModel
        from draftline.serve.server import bind, serve

    port = check_integer("--port", arguments.port, 0, 65535)
    max_queue = check_integer("--max-queue", arguments.max_queue, 0)
    key = _read_key(arguments.api_key_file)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("draftline").setLevel(logging.INFO)
    # A container's first process ignores a signal that has no handler, and loading can be slow.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with bind(arguments.host, port) as listener:
        loaded = load_bundle(arguments, for_many=True)
        with loaded.pipeline:
            name = arguments.model_name or Path(loaded.bundle.manifest.models["target"].source).name
            serve(listener, ServedModel(loaded, name), max_queue, key)
    return 0


def _read_key(path: Path | None) -> str | None:
    key = read_text(path, OptionError) if path else os.environ.get(_KEY_VARIABLE)
    if key is None:
        return None
    # An empty key is far likelier a lost secret than a wish for an open service.
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise OptionError(f"{path or _KEY_VARIABLE} must hold a key: one line of ASCII characters")
    return key
