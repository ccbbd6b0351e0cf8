"""Each bundle's distance from the fp32 model, on one text, beside Q4_0's scheme.

    python benchmarks/accuracy.py INT8_BUNDLE INT4_BUNDLE

The first bundle writes the text. It needs the `export` and `check` extras.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

from draftline.api.loading import Loaded, choose_settings, load_parts
from draftline.arrays import Floats
from draftline.backends.reference_run import sequence_logits
from draftline.bundle.folder import open_bundle
from draftline.bundle.reference import log_softmax, mean_kl
from draftline.cli.bench import BUILT_IN_PROMPTS
from draftline.inputs.prompt_files import read_prompts
from draftline_export.export import export_bundle
from draftline_export.models.source_model import load_source_model
from draftline_export.recipe import Recipe


def load(folder: Path) -> Loaded:
    bundle = open_bundle(folder)
    return load_parts(bundle, choose_settings(bundle))


def q4_0_scales(columns: Floats, *_: object) -> Floats:
    """In blocks of 32, the largest weight maps to -8, and the scale is a float16."""
    peak = np.take_along_axis(columns, np.abs(columns).argmax(axis=0)[None], axis=0)[0]
    return (peak / -8).astype(np.float16).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    bundles = parser.parse_args().bundles
    writer = load(bundles[0])
    target = writer.bundle.manifest.models["target"]
    texts = []
    with writer.pipeline as pipeline:
        for entry in read_prompts(BUILT_IN_PROMPTS):
            prompt = writer.tokenizer.encode_prompt([{"role": "user", "content": entry.text}])
            texts.append((prompt + pipeline.generate(prompt).token_ids[:-1], len(prompt) - 1))
    source = load_source_model(target.source, target.revision, target.max_context)
    expected = np.vstack([log_softmax(source(tokens)[first:]) for tokens, first in texts])
    del source

    def report(name: str, folder: Path) -> None:
        backend = load(folder).backends["target"]
        actual = np.vstack([log_softmax(sequence_logits(backend, *text)) for text in texts])
        same = np.mean(expected.argmax(axis=1) == actual.argmax(axis=1))
        print(f"{name}: KL {mean_kl(expected, actual):.4f}, same top token {same:.1%}", flush=True)

    print(f"{len(expected)} generated tokens")
    for folder in bundles:
        report(folder.name, folder)
    recipe = Recipe(target=target.source, target_revision=target.revision, precision="int4")
    with (
        TemporaryDirectory() as scratch,
        mock.patch("draftline_export.routes.family.Importance", return_value=None),
        mock.patch("draftline_export.weights.quantize._int4_scales", q4_0_scales),
    ):
        export_bundle(recipe, Path(scratch, "bundle"))
        os.environ["DRAFTLINE_KERNELS"] = "stock"  # the kernels take only bfloat16 scales
        report("Q4_0's scheme, with an int8 head", Path(scratch, "bundle"))


if __name__ == "__main__":
    main()
