"""How `load` asks for a device's backends."""

from dataclasses import dataclass
from pathlib import Path

from draftline.bundle.manifest import ModelInfo


@dataclass(frozen=True)
class Settings:
    threads: int
    max_context: int
    slots: int
    engine_cache: Path | None = None

    def context_of(self, model: ModelInfo) -> int:
        room = model.head.max_rows if model.head else 0  # a head's pass follows the whole text
        return min(self.max_context + room, model.max_context)
