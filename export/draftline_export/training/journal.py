"""A job's clock and progress, saved so that the same command resumes it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from draftline.errors import TrainingError
from draftline.planning.bidding import Clock
from draftline.system.whole_files import staged_file
from draftline_export.training.evaluation import Evaluation
from draftline_export.training.saving import saving

_SAVE_EVERY_SECONDS = 60
_MOST_SAVING_SHARE = 0.02


class Journal:
    def __init__(self, path: Path, clock: Clock, began: float) -> None:
        self.path = path
        self._clock = clock
        saved = self._read() if path.is_file() else {}
        self.resumed = bool(saved)
        self._began: float = began - saved.get("spent", 0.0)
        self.before = Evaluation(**saved["before"]) if saved else None
        self.reserve: float = saved.get("reserve", 0.0)
        """The seconds kept for what follows the training."""
        self.answers: int | None = saved.get("answers")
        """How many are trained on, once writing them has ended."""
        self.training_began: float = saved.get("training_began", 0.0)
        self.trainer: dict[str, Any] | None = saved.get("trainer")
        self._next_save = self.spent + _SAVE_EVERY_SECONDS

    @property
    def spent(self) -> float:
        """Seconds, in this run and in those that it resumes."""
        return self._clock() - self._began

    @property
    def is_due(self) -> bool:
        return self.spent >= self._next_save

    def save(self) -> None:
        began = self.spent
        fields = {name: getattr(self, name) for name in ("reserve", "answers", "training_began")}
        before = self.before and asdict(self.before)
        with saving(self.path), staged_file(self.path) as path:
            torch.save({**fields, "spent": began, "before": before, "trainer": self.trainer}, path)
        ended = self.spent
        self._next_save = ended + max(_SAVE_EVERY_SECONDS, (ended - began) / _MOST_SAVING_SHARE)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(torch.load(self.path, map_location="cpu", weights_only=True))
        except Exception as error:  # unpickling fails in many ways
            raise TrainingError(f"{self.path} is damaged; delete it to start again") from error
