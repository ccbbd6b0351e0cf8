"""Answer one prompt."""

import argparse
import json
import sys
from array import array
from contextlib import suppress
from dataclasses import asdict

from draftline.cli.arguments import add_answer_arguments, load_bundle, read_options
from draftline.cli.display import AnswerPrinter
from draftline.errors import OptionError, PromptError
from draftline.inputs.user_files import read_standard_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    add("--stdin", action="store_true", help="add standard input's text after the prompt")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--json", action="store_true", help="print the result and its statistics as JSON")
    add("--logprobs", type=int, metavar="N", help="with --json: each token's, and the N best")


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments)
    if arguments.raw and arguments.system is not None:
        raise OptionError("--system needs the chat template, and --raw skips it; drop one")
    if arguments.logprobs is not None and not arguments.json:
        raise OptionError("--logprobs shows only in JSON; add --json")
    reads_input = arguments.prompt == "-" or arguments.stdin
    typed = [] if arguments.prompt == "-" else [arguments.prompt]
    text = "\n\n".join([*typed, read_standard_input()] if reads_input else typed)
    if not text:
        raise PromptError("the prompt is empty")
    messages = [{"role": "user", "content": text}]
    if arguments.system is not None:
        messages.insert(0, {"role": "system", "content": arguments.system})
    prompt = text if arguments.raw else messages

    with load_bundle(arguments, exports=True).pipeline as pipeline:
        if not reads_input and _has_piped_text():
            print(
                "note: standard input is not read; --stdin adds it to the prompt", file=sys.stderr
            )
        if arguments.json:
            result = pipeline.generate(prompt, options)
            logprobs = [asdict(entry) for entry in result.logprobs or ()] or None
            fields = vars(result) | {"logprobs": logprobs, "stats": result.stats.to_dict()}
            print(json.dumps(fields))
        else:
            printer = AnswerPrinter(arguments.color, arguments.stats, pipeline.drafters)
            printer.show(pipeline.stream(prompt, options))
    return 0


def _has_piped_text() -> bool:
    """It reads nothing, since in a shell's loop the text is the loop's own."""
    with suppress(ImportError, AttributeError, OSError, ValueError):
        import fcntl
        import termios

        fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, waiting := array("i", [0]))
        return waiting[0] > 0 and not sys.stdin.isatty()
    return False
