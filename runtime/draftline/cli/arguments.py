"""Flags that several commands share."""

import argparse
from dataclasses import fields

from draftline.api.loading import Loaded, choose_settings, load_parts
from draftline.bundle.folder import open_bundle
from draftline.inputs.options import ACCEPTANCE_RULES, Options


def add_bundle_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a folder that 'draftline export' wrote")
    add = parser.add_argument_group("loading").add_argument
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--max-context", type=int, metavar="N", help="default: the bundle's")
    add("--engine-cache", metavar="DIR", help="the folder for engines that a device builds")


def load_bundle(arguments: argparse.Namespace, cache_slots: int = 1) -> Loaded:
    bundle = open_bundle(arguments.bundle)
    settings = choose_settings(
        bundle, arguments.threads, arguments.max_context, cache_slots, arguments.engine_cache
    )
    return load_parts(bundle, settings)


def add_option_arguments(parser: argparse.ArgumentParser, *, max_tokens: int) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, default=max_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="N", help="sample among the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that sum to P")
    add("--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, against any seen token")
    add("--presence-penalty", type=float, metavar="X", help="against tokens in the answer")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each occurrence")
    add("--logit-bias", type=_bias, action="append", metavar="ID=X", help="may be repeated")
    add("--seed", type=int, metavar="S", help="default: a random one")
    add("--stop", action="append", metavar="TEXT", help="end before TEXT; may be repeated")
    add = parser.add_argument_group("speculation").add_argument
    add("--draft-length", type=int, metavar="K", help="fix K; default: planned each round")
    add("--acceptance", choices=ACCEPTANCE_RULES, help="default: coupled")


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that show an answer."""
    add_bundle_arguments(parser)
    add_option_arguments(parser, max_tokens=512)
    add = parser.add_argument
    add(
        "--drafter", metavar="NAME", help="auto (the default), none, lookup, model or a head's name"
    )
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--color",
        choices=("auto", "always", "never"),
        default="auto",
        help="colour each token by its source; default: on a terminal",
    )
    add("--stats", action="store_true", help="print every statistic after the answer")


def read_options(arguments: argparse.Namespace) -> Options:
    values = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    if values["logit_bias"]:
        values["logit_bias"] = dict(values["logit_bias"])
    given = {name: value for name, value in values.items() if value is not None}
    return Options(**given)


def _bias(text: str) -> tuple[int, float]:
    token, _, value = text.partition("=")
    try:
        return int(token), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form 123=-5") from None
