"""Build a bundle's TensorRT engines, for this GPU or ahead of time."""

import argparse
import sys

from draftline.api.loading import choose_settings
from draftline.bundle.folder import open_bundle
from draftline.cli.arguments import add_bundle_arguments
from draftline.errors import OptionError, needs_extra
from draftline.system.machine import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_arguments(parser)
    parser.add_argument(
        "--sm",
        type=int,
        metavar="N",
        help="compile with TensorRT-RTX for this architecture, such as 86; it needs no GPU",
    )


def run(arguments: argparse.Namespace) -> int:
    bundle = open_bundle(arguments.bundle)
    if bundle.manifest.device != "tensorrt":
        raise OptionError(
            f"{arguments.bundle} is for the {bundle.manifest.device} device, which has no engines "
            "to build; run it as it is, or export again with --device tensorrt"
        )
    settings = choose_settings(
        bundle, arguments.threads, arguments.max_context, engine_cache=arguments.engine_cache
    )
    with needs_extra("tensorrt"):
        from draftline.backends.tensorrt import build_engines

    for file in build_engines(bundle, settings, arguments.sm):
        size = format_bytes(file.path.stat().st_size)
        print(f"{file.role}: {file.path} ({size}, {file.graph} graph, {file.key.target})")
    if arguments.sm is None:
        print("each engine matches the bundle's reference logits", file=sys.stderr)
    else:
        print("the engines have not run; loading checks them on the GPU", file=sys.stderr)
    return 0
