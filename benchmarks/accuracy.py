"""Each bundle's distance from the fp32 model, on one text, beside that of GGUF files.

    python benchmarks/accuracy.py INT8_BUNDLE INT4_BUNDLE [--gguf FILE]

The first bundle writes the text. It needs the `export` and `check` extras, and `--gguf` the gguf
package. A GGUF file's weights run in float32, so it is spared the rounding of activations.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftline.api.loading import Loaded, choose_settings, load_parts
from draftline.arrays import Floats
from draftline.bundle.folder import open_bundle
from draftline.bundle.reference import log_softmax, mean_kl
from draftline.devices.checks.reference_run import sequence_logits
from draftline.inputs.prompt_files import read_prompts
from draftline_cli.bench import BUILT_IN_PROMPTS
from draftline_export.checkpoints.sources import Source
from draftline_export.models.source_model import load_model, model_logits


def load(folder: Path) -> Loaded:
    bundle = open_bundle(folder)
    return load_parts(bundle, choose_settings(bundle))


def take_gguf_weights(model: Any, path: Path) -> None:
    """For Llama's layout, in which llama.cpp interleaves the halves of queries and keys."""
    gguf, config = import_module("gguf"), model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    interleaved = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if heads := interleaved.get(name.split(".")[-2]):
            values = values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2)
        parameter.data.copy_(torch.tensor(values).reshape(parameter.shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--gguf", action="append", type=Path, default=[])
    arguments = parser.parse_args()
    writer = load(arguments.bundles[0])
    target = writer.bundle.manifest.models["target"]
    with writer.pipeline as pipeline:
        entries = read_prompts(BUILT_IN_PROMPTS)
        prompts = [pipeline.tokenize([{"role": "user", "content": e.text}]) for e in entries]
        answers = [result.token_ids for result in pipeline.generate_many(prompts, max_tokens=128)]
    del writer
    texts = [(p + answer[:-1], len(p) - 1) for p, answer in zip(prompts, answers, strict=True)]
    model = load_model(Source(target.source, target.revision), target.max_context)

    def in_torch(tokens: list[int], first: int) -> Floats:
        return model_logits(model, tokens, last=len(tokens) - first)

    expected = [log_softmax(in_torch(*text)).astype(np.float32) for text in texts]
    count = sum(map(len, expected))

    def report(name: str, size: int, logits: Callable[[list[int], int], Floats]) -> None:
        kl = same = 0.0
        for text, wanted in zip(texts, expected, strict=True):
            actual = log_softmax(logits(*text))
            kl += mean_kl(wanted, actual) * len(wanted) / count
            same += np.sum(wanted.argmax(axis=1) == actual.argmax(axis=1)) / count
        print(f"{name}: {size / 1e9:.2f} GB, KL {kl:.4f}, same top token {same:.1%}", flush=True)

    print(f"{count} generated tokens")
    for folder in arguments.bundles:
        loaded = load(folder)
        with loaded.pipeline:
            size = loaded.bundle.manifest.files[target.weights].bytes
            report(folder.name, size, partial(sequence_logits, loaded.devices["target"]))
    for path in arguments.gguf:
        take_gguf_weights(model, path)
        report(path.name, path.stat().st_size, in_torch)


if __name__ == "__main__":
    main()
