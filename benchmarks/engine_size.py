"""Compiles a real pair with TensorRT-RTX, and compares each engine's size with its weights'.

It also runs each graph on ONNX Runtime's CPU provider, against the bundle's reference logits.
It needs no GPU, and takes about ten minutes:

    pip install -r tests/gpu/requirements.txt
    python benchmarks/engine_size.py
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from draftline.backends.reference_run import distance_of
from draftline.backends.tensorrt import builder
from draftline.bundle.reference import Reference
from gpu.helpers import GRAPHS, compile_with_rtx, loaded_on_cpu
from support.bundles import export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", nargs="+", default=["fp16", "int8", "int4"])
    parser.add_argument("--one-profile", action="store_true", help="to see what the second adds")
    arguments = parser.parse_args()
    profiles = 1 if arguments.one_profile else 2
    print("precision graph    model   weights MB  engine MB  ratio  KL on the CPU")
    for precision in arguments.precision:
        with TemporaryDirectory() as scratch:
            bundle = Path(scratch, "bundle")
            export(
                bundle, arguments.target, arguments.draft, device="tensorrt", precision=precision
            )
            for graph in GRAPHS:
                distances = measure_distances(bundle, graph)
                for engine in compile_engines(bundle, graph, Path(scratch), profiles):
                    weights = (bundle / f"{engine.role}.weights").stat().st_size / 1e6
                    size = engine.path.stat().st_size / 1e6
                    print(
                        f"{precision:10}{graph:9}{engine.role:8}{weights:10.0f}{size:11.0f}"
                        f"{size / weights:7.2f}  {distances[engine.role]:.2g}",
                        flush=True,
                    )


def compile_engines(bundle: Path, graph: str, cache: Path, profiles: int) -> list[Any]:
    choose = builder.choose_profiles
    with patch.object(builder, "choose_profiles", lambda *sizes: choose(*sizes)[:profiles]):
        return compile_with_rtx(bundle, graph, cache)


def measure_distances(bundle: Path, graph: str) -> dict[str, float]:
    with loaded_on_cpu(bundle, graph) as loaded:
        return {
            role: distance_of(backend, Reference.read(bundle / f"{role}.reference.npz")).kl
            for role, backend in loaded.backends.items()
        }


if __name__ == "__main__":
    main()
