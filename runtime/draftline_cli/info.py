"""Show what a bundle holds, and the memory that it needs. It loads no model."""

import argparse
import json
from typing import Any

from draftline.bundle.folder import Bundle, open_bundle
from draftline.bundle.head_format import MARKOV
from draftline.devices.memory import bytes_per_position
from draftline.system.machine import format_bytes
from draftline_cli.hub import find_bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle", metavar="BUNDLE", help="a folder, or a Hub id that was run before"
    )
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def run(arguments: argparse.Namespace) -> int:
    facts = _describe(open_bundle(find_bundle(arguments.bundle, exports=False)))
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return 0
    models = {
        role: f"{m['source']}: {m['architecture']} in {m['precision']}, {format_bytes(m['bytes'])}"
        for role, m in facts["models"].items()
    }
    context, longest = facts["context"], facts["longest_context"]
    weights, cache = facts["weight_bytes"], facts["cache_bytes_per_context"]
    rows = {
        "bundle": f"{facts['folder']}: format {facts['format']}, {format_bytes(facts['bytes'])}",
        **models,
        "devices": ", ".join(facts["devices"]),
        "context": f"{context} tokens" + f"; --max-context goes to {longest}" * (longest > context),
        "drafters": f"{', '.join(facts['drafters'])}; up to {facts['max_draft']} drafts in a round",
        "chat": "it has a chat template" if facts["has_chat_template"] else "raw prompts only",
        "memory": f"about {format_bytes(weights + cache)}: {format_bytes(weights)} of weights, and "
        f"up to {format_bytes(cache)} for each context in the cache",
    }
    for name, text in rows.items():
        print(f"{name:9} {text}")
    return 0


def _describe(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    models, target = manifest.models, manifest.models["target"]
    on_kernels = all(model.program for model in models.values())
    sizes = {role: manifest.files[model.weights].bytes for role, model in models.items()}
    is_half = {role: manifest.device != "cpu" or bool(m.program) for role, m in models.items()}
    per_position = bytes_per_position(
        manifest, {role: 2 if is_half[role] else 4 for role in models}
    )
    heads = [role for role, model in models.items() if model.head and model.head.kind != MARKOV]
    return {
        "folder": str(bundle.folder),
        "format": manifest.format_version,
        "bytes": sum(file.bytes for file in manifest.files.values()),
        "models": {
            role: {
                name: getattr(model, name)
                for name in ("source", "revision", "architecture", "precision")
            }
            | {"bytes": sizes[role]}
            for role, model in models.items()
        },
        "devices": [manifest.device, "cuda"] if on_kernels else [manifest.device],
        "context": target.max_context,
        "longest_context": target.longest_context(on_kernels=bool(target.program)),
        "drafters": ["lookup", *(["model"] if "draft" in models else []), *heads],
        "max_draft": manifest.max_draft,
        "has_chat_template": manifest.text.chat_template is not None,
        "weight_bytes": sum(sizes.values()),
        "cache_bytes_per_context": sum(per_position[r] * m.max_context for r, m in models.items()),
    }
