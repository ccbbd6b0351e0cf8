"""Lets a Hub id stand for a bundle, which is exported once into the user's cache."""

import re
import sys
from pathlib import Path

from draftline.bundle.manifest import MANIFEST_NAME
from draftline.cli.display import progress_bar
from draftline.errors import needs_extra
from draftline.system.machine import format_bytes, usable_memory, user_cache

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def find_bundle(name: str, *, exports: bool, threads: int | None = None) -> str | Path:
    """A name such as engines/typo, whose first part is a folder here, is never sent to the Hub."""
    if not _HUB_ID.fullmatch(name) or Path(name).parent.exists():
        return name
    folder = user_cache() / "bundles" / name.replace("/", "--")
    if (folder / MANIFEST_NAME).is_file():
        return folder
    if not exports:
        return name
    with needs_extra("export"):
        from draftline_export.defaults import choose_recipe
        from draftline_export.export import export_bundle, sizes_of

    recipe = choose_recipe(name, usable_memory())
    downloads, weights = map(format_bytes, sizes_of(recipe))
    drafted = f", with the draft {recipe.draft}" if recipe.draft else ""
    print(
        f"Exporting {name} in {recipe.precision}{drafted}. This downloads {downloads}, and writes "
        f"{weights} to {folder}. Later runs start from there.",
        file=sys.stderr,
    )
    export_bundle(recipe, folder, progress_bar(), threads)
    return folder
