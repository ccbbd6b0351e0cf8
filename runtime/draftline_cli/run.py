"""Answer one prompt."""

import argparse
import json
import sys
import threading
from dataclasses import asdict

from draftline.errors import OptionError, PromptError
from draftline.inputs.user_files import has_piped_input, read_standard_input
from draftline_cli.arguments import add_answer_arguments, load_bundle, read_options
from draftline_cli.display import AnswerPrinter

_SILENT_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_answer_arguments(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="piped text is added after it; - takes that alone")
    add("--stdin", action="store_true", help="read standard input even from a terminal")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--json", action="store_true", help="print the result and its statistics as JSON")
    add("--logprobs", type=int, metavar="N", help="with --json: each token's, and the N best")


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments)
    if arguments.raw and arguments.system is not None:
        raise OptionError("--system needs the chat template, and --raw skips it; drop one")
    if arguments.logprobs is not None and not arguments.json:
        raise OptionError("--logprobs shows only in JSON; add --json")
    texts = [] if arguments.prompt == "-" else [arguments.prompt]
    if not texts or arguments.stdin or has_piped_input():
        texts.append(_read_input())
    text = "\n\n".join(filter(None, texts))
    if not text:
        raise PromptError("the prompt is empty")
    messages = [{"role": "user", "content": text}]
    if arguments.system is not None:
        messages.insert(0, {"role": "system", "content": arguments.system})
    prompt = text if arguments.raw else messages

    with load_bundle(arguments, exports=True).pipeline as pipeline:
        if arguments.json:
            result = pipeline.generate(prompt, options)
            logprobs = [asdict(entry) for entry in result.logprobs or ()] or None
            fields = vars(result) | {"logprobs": logprobs, "stats": result.stats.to_dict()}
            print(json.dumps(fields))
        else:
            printer = AnswerPrinter(arguments.color, arguments.stats, pipeline.drafters)
            printer.show(pipeline.stream(prompt, options))
    return 0


def _read_input() -> str:
    """A pipe that a parent left open would otherwise look like a hang."""
    note = "note: waiting for standard input to end; < /dev/null leaves it out"
    timer = threading.Timer(_SILENT_SECONDS, print, [note], {"file": sys.stderr})
    timer.start()
    try:
        return read_standard_input()
    finally:
        timer.cancel()
