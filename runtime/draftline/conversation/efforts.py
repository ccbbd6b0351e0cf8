"""Maps a reasoning effort to the variables that a chat template knows."""

import re
from functools import cached_property

from draftline.conversation.traits import Traits
from draftline.inputs.options import REASONING_EFFORTS
from draftline.text.chat import ChatTemplate

# Most templates have only a switch, under one of these two names.
SWITCHES = ("enable_thinking", "thinking")
_USUAL = {"low", "medium", "high"}


class Efforts:
    def __init__(self, template: ChatTemplate, traits: Traits) -> None:
        self._template = template
        self._traits = traits

    def variables(self, effort: str) -> dict[str, object]:
        switches: dict[str, object] = dict.fromkeys(SWITCHES, effort != "none")
        if nearest := self._nearest(effort):
            return {**switches, "reasoning_effort": nearest}
        return switches

    def _nearest(self, effort: str) -> str | None:
        """Of two that are as near, the higher. No level stands in for none, nor the reverse."""
        if effort in self._known or effort == "none":
            return effort if effort in self._known else None
        wanted, levels = REASONING_EFFORTS.index(effort), reversed(self._known)
        return min(
            (level for level in levels if level != "none"),
            key=lambda level: abs(REASONING_EFFORTS.index(level) - wanted),
            default=None,
        )

    @cached_property
    def _known(self) -> list[str]:
        """Those that it doesn't refuse. If it refuses none, it may still name some."""
        taken = [
            effort
            for effort in REASONING_EFFORTS
            if self._traits.accepts(reasoning_effort=effort, **dict.fromkeys(SWITCHES, True))
        ]
        named = {*re.findall(r"""['"](\w+)['"]""", self._template.source)} & {*REASONING_EFFORTS}
        if len(taken) < len(REASONING_EFFORTS) or not named - {"none"}:
            return taken
        return [effort for effort in taken if effort in named | _USUAL]
