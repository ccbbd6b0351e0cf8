"""Hold a conversation."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from draftline.cli.arguments import add_answer_arguments, load_bundle, read_options
from draftline.cli.display import AnswerPrinter
from draftline.errors import PromptError

_HELP = "/clear starts over, Ctrl-C stops an answer, and /exit or Ctrl-D leaves"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments)
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    interactive = sys.stdin.isatty()
    with load_bundle(arguments).pipeline as pipeline:
        # Refuses bad options, or a missing template, before the user types anything.
        pipeline.stream([*opening, {"role": "user", "content": ""}], options).close()
        printer = AnswerPrinter(arguments.color, arguments.stats, pipeline.drafters)
        history = opening
        for line in _user_lines(interactive):
            if line == "/clear":
                history = opening
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                stream = pipeline.stream(messages, options)
            except PromptError as error:
                if not interactive:
                    raise
                print(f"error: {error}; /clear starts over", file=sys.stderr)
                continue
            try:
                printer.show(stream)
            except KeyboardInterrupt:
                if not interactive:  # at a keyboard, Ctrl-C stops only the answer
                    raise
            history = [*messages, {"role": "assistant", "content": stream.result.text}]
    return 0


def _user_lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing)
        print(_HELP, file=sys.stderr)
    with suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line
