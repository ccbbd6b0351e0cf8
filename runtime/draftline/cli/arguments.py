"""Flags that several commands share."""

import argparse
from dataclasses import fields, replace

from draftline.api.loading import Loaded, choose_settings, load_parts
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle, open_bundle
from draftline.inputs.options import ACCEPTANCE_RULES, Options


def add_bundle_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a folder that 'draftline export' wrote")
    add = parser.add_argument_group("loading").add_argument
    add("--device", metavar="NAME", help="default: the bundle's; cuda runs a cpu bundle on a GPU")
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--max-context", type=int, metavar="N", help="default: the bundle's")
    add("--engine-cache", metavar="DIR", help="the folder for engines that a device builds")


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that run many requests at once."""
    add = parser.add_argument_group(
        "cache", "by default, a quarter of the free memory"
    ).add_argument
    add("--cache-memory", metavar="SIZE", help="for all requests together, such as 2GB")
    add("--cache-slots", type=int, metavar="N", help="the same, in whole contexts")


def read_settings(bundle: Bundle, arguments: argparse.Namespace) -> Settings:
    names = ("threads", "max_context", "cache_slots", "engine_cache", "cache_memory", "device")
    return choose_settings(bundle, **{name: getattr(arguments, name, None) for name in names})


def load_bundle(arguments: argparse.Namespace, *, for_many: bool = False) -> Loaded:
    bundle = open_bundle(arguments.bundle)
    settings = read_settings(bundle, arguments)
    if for_many and arguments.cache_slots is None:
        settings = replace(settings, contexts=None)
    return load_parts(bundle, settings)


def add_option_arguments(parser: argparse.ArgumentParser, *, max_tokens: int) -> None:
    add = parser.add_argument_group("options").add_argument
    for option in fields(Options):
        if flag := option.metadata["flag"]:
            name, action = option.name.replace("_", "-"), "append" if flag.repeats else "store"
            add(
                f"--{name}",
                action=action,
                type=flag.parse,
                metavar=flag.placeholder,
                help=flag.help,
            )
    parser.set_defaults(max_tokens=max_tokens)
    add("--logit-bias", type=_bias, action="append", metavar="ID=X", help="may be repeated")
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
