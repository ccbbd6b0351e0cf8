"""Exports and opens bundles, with their parts in reach."""

from draftline.api.loading import choose_settings, load_parts
from draftline.bundle.folder import open_bundle
from draftline_export.export import export_bundle
from draftline_export.recipe import Recipe

STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_BUILD = {
    "CMAKE_BUILD_TYPE": "Quick",
    "SKBUILD_CMAKE_BUILD_TYPE": "Quick",
    "CFLAGS": "-Og -DUNROLL=",
}
"""The environment for a second build of the kernels, whose speed doesn't matter."""


def export(output, target, draft=None, **settings):
    export_bundle(Recipe(target=str(target), draft=draft and str(draft), **settings), output)
    return output


def open_parts(folder, **settings):
    bundle = open_bundle(folder)
    return load_parts(bundle, choose_settings(bundle, **settings))
