"""Exports a decoder through Optimum, and refuses a graph that doesn't give the model's logits."""

import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
import optimum.exporters.onnx.model_configs  # noqa: F401  (registers the architectures)
import torch
from optimum.exporters.onnx import export
from optimum.exporters.tasks import TasksManager
from rich.progress import Progress

from draftline.bundle.manifest import ModelInfo
from draftline.bundle.reference import Reference
from draftline.devices.onnxruntime.optimum import GRAPH
from draftline.errors import ExportError
from draftline_export.checkpoints.checkpoint import Checkpoint
from draftline_export.checkpoints.config import Config
from draftline_export.models.source_model import load_model, model_logits
from draftline_export.routes.base import ModelJob
from draftline_export.routes.optimum import settings
from draftline_export.routes.optimum.rewrite import DecoderGraph
from draftline_export.routes.optimum.trace_check import CHECKED_ROWS, check_trace
from draftline_export.weights.sizes import matrix_bytes
from draftline_export.weights.store import TensorFile

logger = logging.getLogger("draftline")


class OptimumRoute:
    def __init__(self, job: ModelJob, config: Config) -> None:
        self.job = job
        self._kind = config.get("model_type", str)
        try:
            self._onnx_config = TasksManager.get_exporter_config_constructor(
                "onnx",
                model_type=self._kind,
                task="text-generation-with-past",
                library_name="transformers",
            )
        except (KeyError, ValueError) as error:
            raise config.error(
                f"neither Draftline nor Optimum can export '{self._kind}' as a text decoder; "
                "a checkpoint's own code is never run"
            ) from error
        self._settings = settings.read_settings(job.source, config)
        self.max_positions = self.usual_positions = settings.max_positions(self._settings)
        outline = settings.outline_model(self._settings, config)
        config.expect("architectures", [type(outline).__name__])
        self.vocab_size: int = outline.get_input_embeddings().num_embeddings
        shapes = [
            (name, parameter.shape[0], parameter.shape[1])
            for name, parameter in outline.named_parameters(remove_duplicate=False)
            if parameter.ndim == 2
        ]
        modules = outline.named_modules()
        tables = {f"{name}.weight" for name, m in modules if isinstance(m, torch.nn.Embedding)}
        self.weight_bytes = sum(
            matrix_bytes(rows, columns, "fp32" if name in tables else job.precision)
            for name, rows, columns in shapes
        )
        # Optimum writes a large graph's float32 weights twice before it tidies up.
        self.scratch_bytes = 2 * sum(
            matrix_bytes(rows, columns, "fp32") for _, rows, columns in shapes
        )
        logger.warning(
            "the %s is a '%s' model, so it goes through Optimum. That graph copies its cache on "
            "every pass, verifies chains but not trees, and runs without Draftline's kernels, so "
            "expect it to be slower, most of all on long texts",
            *(job.role, self._kind),
        )

    def check(self, checkpoint: Checkpoint) -> None:
        """transformers matches the weights to the config as it loads them."""

    def write(
        self, checkpoint: Checkpoint, context: int, folder: Path, progress: Progress
    ) -> ModelInfo:
        job, role = self.job, self.job.role
        task = progress.add_task(f"{role}: tracing with Optimum", total=None)
        model = load_model(job.source)
        # Both come first, because tracing patches the model.
        reference = job.reference("transformers")
        tokens = job.reference_tokens(context, self.vocab_size)
        Reference.from_logits(tokens, model_logits(model, tokens)).write(folder / reference.file)
        probe = np.resize(tokens, settings.length_to_check(self._settings, context)).tolist()
        expected = model_logits(model, probe, last=CHECKED_ROWS)

        weights = TensorFile(folder / f"{role}.weights")
        with TemporaryDirectory(dir=folder) as scratch:
            traced = self._trace(model, Path(scratch) / "model.onnx")
            del model
            graph = DecoderGraph(ir.load(traced), job.source.name)
            is_exact = check_trace(traced, job, probe, expected)
            graph.fit_to_bundle(weights, job.precision)
            info = graph.save(folder / f"{role}.{GRAPH}.onnx")
        progress.update(task, total=1, completed=1)
        return ModelInfo(
            source=job.source.name,
            revision=job.source.revision,
            architecture=self._kind,
            precision=job.precision,
            vocab_size=expected.shape[1],
            max_context=context,
            caches=[graph.cache],
            weights=weights.path.name,
            graphs={GRAPH: info},
            reference=reference,
            verifies_exactly=is_exact,
        )

    def _trace(self, model: Any, path: Path) -> Path:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of what a trace may get wrong, which we test
                config = self._onnx_config(model.config, use_past_in_inputs=True)
                export(model, config, path, disable_dynamic_axes_fix=True)
        except OSError:
            raise
        except Exception as error:  # each model's code fails in its own way
            raise ExportError(f"Optimum can't export {self.job.source.name}: {error}") from error
        return path
