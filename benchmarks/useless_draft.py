"""Writes a useless draft: a real one's checkpoint with the rows of every matrix shuffled.

python benchmarks/useless_draft.py HuggingFaceTB/SmolLM2-135M-Instruct FOLDER

"""

import argparse
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from draftline_export.checkpoints.sources import Source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draft")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    source = Source(arguments.draft)
    source.fetch(["model.safetensors"])
    arguments.folder.mkdir(parents=True)
    for path in source.folder.glob("*.json"):
        shutil.copyfile(path, arguments.folder / path.name)
    random = np.random.default_rng(0)
    tensors = load_file(source.require("model.safetensors"))
    shuffled = {name: random.permutation(tensor) for name, tensor in tensors.items()}
    save_file(shuffled, arguments.folder / "model.safetensors")


if __name__ == "__main__":
    main()
