"""A PEFT LoRA adapter, and what it does to each tensor of its base."""

import logging
import re
from collections.abc import Callable

import numpy as np

from draftline.arrays import Floats
from draftline.errors import ExportError
from draftline_export.checkpoints.checkpoint import Checkpoint, text_name
from draftline_export.checkpoints.config import Config
from draftline_export.checkpoints.shards import INDEX, SINGLE_FILE
from draftline_export.checkpoints.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from draftline_export.checkpoints.tensors import Tensor

_UNMERGEABLE = """alora_invocation_tokens arrow_config kasa_config layer_replication
    monteclora_config target_parameters trainable_token_indices use_bdlora use_qalora"""
# The other ways, such as PiSSA and LoftQ, rewrite the base that the adapter then needs.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NAME = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.(lora_.+|weight|bias)")
# PEFT saves a resized table under these names as well as its own.
_COPY = re.compile(r"\.(modules_to_save|original_module)\b")
# Only the text model is exported, and no text passes through these.
_TOWER = re.compile(
    r"(model\.)?(visual|vision_(tower|model)|audio_tower|embed_(vision|audio)|multi_modal_projector)"
    r"(\..*)?"
)
_FACTORS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))
_MAGNITUDE, _BIAS = "lora_magnitude_vector", "lora_B.bias"

logger = logging.getLogger("draftline")


def is_adapter(source: Source) -> bool:
    """A merged model is often uploaded with its adapter's files beside it."""
    if not (source.folder / ADAPTER_CONFIG).is_file():
        return False
    return not ((source.folder / INDEX).is_file() or source.has(SINGLE_FILE))


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source = source
        where = f"{source.name}, {ADAPTER_CONFIG}"
        self.config = config = Config(source.read_json(ADAPTER_CONFIG), where)
        config.expect("peft_type", "LORA")
        config.expect("init_lora_weights", *_PLAIN_STARTS)
        for key in _UNMERGEABLE.split():
            config.expect(key, False, [])
        source.fetch([ADAPTER_WEIGHTS])
        self.file = source.require(ADAPTER_WEIGHTS)
        self._tensors = Checkpoint(source, only=[self.file])
        self._unused: dict[tuple[str, str], Tensor] = {}
        self._modules: dict[str, str] = {}
        shapes = self._tensors.shapes
        for name, shape in shapes.items():
            if (plain := _COPY.sub("", name)) != name and plain in shapes:
                continue
            module, part = found.groups() if (found := _NAME.fullmatch(name)) else (name, "")
            if _TOWER.fullmatch(module):
                continue
            self._unused[text_name(module), part] = Tensor(name, shape)
            self._modules[text_name(module)] = module
        if not self._modules:
            logger.warning(
                "%s changes nothing in the text model, which alone is exported", source.name
            )
        self._patterns = {
            key: _compiled(config.section(key)) for key in ("rank_pattern", "alpha_pattern")
        }

    def changes(self, name: str) -> bool:
        return text_name(name).rpartition(".")[0] in self._modules

    def merged(self, name: str, read_base: Callable[[], Floats]) -> Floats:
        module, _, kind = text_name(name).rpartition(".")
        replaced = self._take(module, kind)
        values = read_base() if replaced is None else replaced
        if kind == "bias":
            bias = self._take(module, _BIAS)
            return values if bias is None else values + self._scale(module) * bias
        for is_table, (first, second) in enumerate(_FACTORS):
            if (module, first) in self._unused and (module, second) in self._unused:
                down, up = (
                    self._tensors.read(self._unused.pop((module, n))) for n in (first, second)
                )
                transposed = is_table or self.config.get("fan_in_fan_out", bool, False)
                values = self._updated(module, values.T if transposed else values, down, up)
                values = values.T if transposed else values
        return np.ascontiguousarray(values)

    def check_all_used(self, base: str) -> None:
        if self._unused:
            name = min(tensor.name for tensor in self._unused.values())
            raise ExportError(
                f"{self.source.name} holds '{name}', which matches nothing in {base}; "
                "give its own base as --target, or merge it with PEFT first"
            )

    def _updated(self, module: str, weight: Floats, down: Floats, up: Floats) -> Floats:
        rank = self._setting(module, "r", "rank_pattern")
        if (*up.shape, *down.shape) != (len(weight), rank, rank, weight.shape[1]):
            raise ExportError(
                f"{self.source.name}: the factors of '{module}' are {up.shape} and {down.shape}, "
                f"which don't fit a weight of {weight.shape} at rank {rank:g}; check its base"
            )
        weight = weight + self._scale(module) * (up @ down)
        if (lengths := self._take(module, _MAGNITUDE)) is not None:  # DoRA
            weight *= (lengths / np.linalg.norm(weight, axis=1))[:, None]
        return weight

    def _take(self, module: str, part: str) -> Floats | None:
        tensor = self._unused.pop((module, part), None)
        return self._tensors.read(tensor) if tensor else None

    def _scale(self, module: str) -> float:
        rank = self._setting(module, "r", "rank_pattern")
        is_stabilized = self.config.get("use_rslora", bool, False)
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return float(alpha / (rank**0.5 if is_stabilized else rank))

    def _setting(self, module: str, key: str, overrides: str) -> float:
        for pattern, value in self._patterns[overrides].items():
            if pattern.fullmatch(self._modules[module]):
                return value
        return self.config.positive(key, 8.0)


def _compiled(patterns: Config) -> dict[re.Pattern[str], float]:
    compiled = {}
    for pattern in patterns.values:
        try:
            compiled[re.compile(rf"(.*\.)?({pattern})")] = patterns.positive(pattern)
        except re.error as error:
            raise patterns.error(f"'{pattern}' is not a pattern ({error})") from error
    return compiled
