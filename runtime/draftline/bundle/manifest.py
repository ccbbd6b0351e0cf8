"""The schema of a bundle's manifest.json, which engines/README.md documents."""

import json
import re
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from draftline.bundle.head_format import KINDS
from draftline.errors import BundleError, OptionError
from draftline.inputs.options import Options
from draftline.inputs.validation import check_integer

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
_SIZES = ("vocab_size", "max_context")
_HEAD_SIZES = ("depth", "max_rows")
_CACHE_SIZES = ("layers", "kv_heads", "head_dim")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class FileInfo:
    bytes: int
    sha256: str
    xxh3: str | None = None
    """What each load compares. Older bundles have none."""


@dataclass(frozen=True)
class GraphInfo:
    file: str
    inputs: dict[str, str]
    """Each name's type and shape, such as "int32[rows]"."""
    outputs: dict[str, str]


@dataclass(frozen=True)
class ReferenceInfo:
    file: str
    origin: str


@dataclass(frozen=True)
class HeadInfo:
    kind: str
    depth: int
    """The most tokens that it drafts in a row."""
    max_rows: int
    block: int = 0
    mask_token: int = 0
    vocabulary: str | None = None
    """The file that gives each logit's token."""
    in_auto: bool = True
    """Otherwise only a request that names it drafts with it."""


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class ModelInfo:
    source: str
    revision: str | None
    architecture: str
    precision: str
    vocab_size: int
    max_context: int
    layers: int
    kv_heads: int
    head_dim: int
    weights: str
    graphs: dict[str, GraphInfo]
    reference: ReferenceInfo
    taps: list[int] = field(default_factory=list)
    """The depths of the target's residual stream that a target returns, or that a head reads."""
    states_in: int = 0
    states_out: int = 0
    head: HeadInfo | None = None
    max_positions: int = 0
    """The context that its kernel graph can be given at load. Format 1 has none."""
    more_caches: list[CacheShape] = field(default_factory=list)
    """For the layers that attend with heads of another shape than the first's."""
    state_size: int = 0
    log_size: int = 0
    """The values in its recurrent layers' states, and in a row of their logs."""

    @property
    def caches(self) -> list[CacheShape]:
        first = CacheShape(self.layers, self.kv_heads, self.head_dim)
        return [first, *self.more_caches] if self.layers else []

    def longest_context(self, *, on_kernels: bool) -> int:
        return max(self.max_context, self.max_positions) if on_kernels else self.max_context

    def max_rows(self, max_draft: int) -> int:
        return self.head.max_rows if self.head else max_draft + 1

    def files(self) -> set[str]:
        names = {self.weights, self.reference.file, self.head.vocabulary if self.head else None}
        return {name for name in names if name} | {graph.file for graph in self.graphs.values()}


@dataclass(frozen=True)
class TextInfo:
    tokenizer: str
    chat_template: str | None
    special_tokens: dict[str, str]
    end_tokens: list[int]


@dataclass(frozen=True)
class GenerationInfo:
    """What the target's generation_config.json asks for."""

    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    """Only at an answer's first token."""
    stop_strings: list[str] = field(default_factory=list)
    temperature: float | None = None
    """This and the rest are the service's defaults, where the checkpoint states them."""
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def check(self, vocab_size: int) -> None:
        """Raises an OptionError that names the setting."""
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            for token in getattr(self, name):
                check_integer(f"a token id in {name}", token, 0, vocab_size - 1)
        if len({*self.suppress_tokens, *self.begin_suppress_tokens}) == vocab_size:
            raise OptionError("suppress_tokens and begin_suppress_tokens leave no token to write")
        if not all(self.stop_strings):
            raise OptionError("stop_strings holds an empty string")
        Options(**{n: value for n in _SAMPLING if (value := getattr(self, n)) is not None})


@dataclass(frozen=True)
class Manifest:
    format_version: int
    draftline_version: str
    device: str
    max_draft: int
    text: TextInfo
    models: dict[str, ModelInfo]
    """By role: "target", and optionally "draft" and heads."""
    files: dict[str, FileInfo]
    draft_text: TextInfo | None = None
    """Only where the draft has another tokenizer than the target's."""
    generation: GenerationInfo = field(default_factory=GenerationInfo)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def named_files(self) -> set[str]:
        texts = filter(None, (self.text, self.draft_text))
        names = {name for text in texts for name in (text.tokenizer, text.chat_template)}
        for model in self.models.values():
            names |= model.files()
        return {name for name in names if name is not None}


def parse_manifest(content: bytes) -> Manifest:
    try:
        data = json.loads(content)
    except ValueError as error:
        raise BundleError(f"it is not valid JSON ({error})") from error
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(
            f"it has format version {version}, and this Draftline reads up to "
            f"version {FORMAT_VERSION}; upgrade Draftline"
        )
    manifest: Manifest = _convert(data, Manifest, "")
    if "target" not in manifest.models:
        raise BundleError("models.target is missing")
    counts = {"max_draft": manifest.max_draft}
    for role, model in manifest.models.items():
        if not model.graphs:
            raise BundleError(f"models.{role} has no graph")
        sizes = _SIZES if model.head and not model.layers else _SIZES + _CACHE_SIZES
        counts |= {f"models.{role}.{name}": getattr(model, name) for name in sizes}
        if model.head:
            _check_head(role, model.head, model.taps, manifest.models["target"])
            counts |= {f"models.{role}.head.{n}": getattr(model.head, n) for n in _HEAD_SIZES}
    for name, count in counts.items():
        if count < 1:
            raise BundleError(f"{name} must be positive, not {count}")
    for name, file in manifest.files.items():
        if not re.fullmatch("[0-9a-f]{64}", file.sha256):
            raise BundleError(f"files.{name}.sha256 must be 64 hexadecimal digits")
    try:
        manifest.generation.check(manifest.models["target"].vocab_size)
    except OptionError as error:
        raise BundleError(f"generation: {error}") from error
    return manifest


def _check_head(role: str, head: HeadInfo, taps: list[int], target: ModelInfo) -> None:
    if head.kind not in KINDS:
        raise BundleError(f"models.{role} is a head of the kind '{head.kind}'; upgrade Draftline")
    if not set(taps) <= set(target.taps):
        raise BundleError(f"models.{role} reads states that models.target doesn't return")


def _convert(value: Any, kind: Any, where: str) -> Any:
    """Builds `kind` from parsed JSON, and names the first entry that doesn't fit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _convert(value, arguments[0], where)
    if kind is float and type(value) is int:
        return value
    expected = dict if is_dataclass(kind) else origin or kind
    if type(value) is not expected:
        raise BundleError(f"{where or 'the top level'} must be of type {expected.__name__}")
    if origin is list:
        return [_convert(item, arguments[0], f"{where}[{i}]") for i, item in enumerate(value)]
    prefix = f"{where}." if where else ""
    if origin is dict:
        return {key: _convert(item, arguments[1], prefix + key) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        for entry in fields(kind):
            required = entry.default is MISSING and entry.default_factory is MISSING
            if required and entry.name not in value:
                raise BundleError(f"{prefix}{entry.name} is missing")
        hints = get_type_hints(kind)
        return kind(**{k: _convert(value[k], hints[k], prefix + k) for k in hints if k in value})
    return value
