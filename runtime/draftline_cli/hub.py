"""Lets a Hub id stand for a bundle, which is exported once into the user's cache."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from draftline.bundle.folder import open_bundle
from draftline.bundle.manifest import MANIFEST_NAME
from draftline.errors import DraftlineError, needs_extra
from draftline.system.machine import format_bytes, usable_memory, user_cache
from draftline_cli.display import progress_bar

if TYPE_CHECKING:
    from draftline_export.recipe import Recipe

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

logger = logging.getLogger("draftline")


def find_bundle(name: str, *, exports: bool, threads: int | None = None) -> str | Path:
    """A name such as engines/typo, whose first part is a folder here, is never sent to the Hub."""
    if not _HUB_ID.fullmatch(name) or Path(name).parent.exists():
        return name
    cached = _CachedBundle(name, threads)
    if not exports:
        return cached.folder if cached.exists() else name
    if not cached.exists():
        with needs_extra("export"), cached.turn():
            if not cached.exists():
                cached.create()
    elif cached.lacks_draft():
        try:
            with needs_extra("export"), cached.turn():
                if cached.lacks_draft():
                    cached.add_draft()
        except (DraftlineError, OSError) as error:
            logger.warning("%s still runs without its default draft: %s", name, error)
    return cached.folder


class _CachedBundle:
    def __init__(self, name: str, threads: int | None) -> None:
        self._name = name
        self._threads = threads
        self.folder = user_cache() / "bundles" / name.replace("/", "--")
        self._no_draft = self.folder.with_name(f".{self.folder.name}.no-draft")

    def exists(self) -> bool:
        return (self.folder / MANIFEST_NAME).is_file()

    def lacks_draft(self) -> bool:
        """Not once it has a drafter that was trained, which another export would lose."""
        return self._no_draft.exists() and len(open_bundle(self.folder).manifest.models) == 1

    @contextmanager
    def turn(self) -> Iterator[None]:
        """It waits for any other run that is exporting this id."""
        from filelock import FileLock, Timeout

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.turn"))
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            print(f"Waiting for another run, which is exporting {self._name}.", file=sys.stderr)
            held = lock.acquire()
        with held:
            yield

    def create(self) -> None:
        from draftline_export.checkpoints.sources import UnavailableError
        from draftline_export.defaults import choose_recipe, known_drafter

        try:
            self._export(choose_recipe(self._name, usable_memory()))
            self._no_draft.unlink(missing_ok=True)
        except UnavailableError as error:
            if error.source != known_drafter(self._name):
                raise
            logger.warning(
                "going on without the default draft, which a later run will try again: %s", error
            )
            self._no_draft.touch()
            self._export(choose_recipe(self._name, usable_memory(), drafted=False))

    def add_draft(self) -> None:
        """The target's commit and precision stay, and so its text does."""
        from draftline_export.defaults import drafted_recipe

        target = open_bundle(self.folder).manifest.models["target"]
        recipe = drafted_recipe(self._name)
        self._export(replace(recipe, target_revision=target.revision, precision=target.precision))
        self._no_draft.unlink()

    def _export(self, recipe: "Recipe") -> None:
        from draftline_export.export import export_bundle, sizes_of

        downloads, weights = map(format_bytes, sizes_of(recipe))
        drafted = f", with the draft {draft}" if (draft := recipe.draft or recipe.mtp) else ""
        print(
            f"Exporting {self._name} in {recipe.precision}{drafted}. This downloads {downloads}, "
            f"and writes {weights} to {self.folder}. Later runs start from there.",
            file=sys.stderr,
        )
        export_bundle(recipe, self.folder, progress_bar(), self._threads)
