"""Finds a checkpoint's chat templates, in each place where transformers has stored them."""

from draftline.errors import ExportError
from draftline.inputs.user_files import read_text
from draftline_export.checkpoints.sources import Source

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def read_templates(source: Source) -> dict[str, str]:
    """By their names in `TEMPLATE_FILES`."""
    paths = {name: source.folder / file for name, file in TEMPLATE_FILES.items()}
    files = {name: read_text(path, ExportError) for name, path in paths.items() if path.is_file()}
    if "default" in files:
        return files
    settings, processor = (
        source.read_json(name, required=False)
        for name in ("tokenizer_config.json", "chat_template.json")
    )
    named = settings.get("chat_template") or processor.get("chat_template")
    if isinstance(named, list):
        named = {e.get("name"): e.get("template") for e in named if isinstance(e, dict)}
    if not isinstance(named, dict):
        named = {"default": named}
    return {n: named[n] for n in TEMPLATE_FILES if isinstance(named.get(n), str)} | files


def as_one_template(templates: dict[str, str]) -> str | None:
    if templates.keys() != TEMPLATE_FILES.keys():
        return templates.get("default")
    # Jinja drops a template's last newline, and the plus signs keep all other white space.
    first, second = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools +%}" + first + "{%+ else +%}" + second + "{%+ endif %}"
