"""Joins the turns that a template would refuse or drop, since many insist that roles alternate."""

from draftline.conversation.results import Entry
from draftline.conversation.traits import Traits

BETWEEN_TEXTS = "\n\n"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read."""


class Turns:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._turns: list[list[Entry]] = []
        """Each has the role of its first message."""
        self._last_speaker: int | None = None
        """The last turn that isn't the system's, since templates don't count those."""
        self._ends_with_moved = False
        self._ends_with_calls = False

    def add(self, message: Entry, *, was: str) -> None:
        """`was` is its role before it was moved to one that the template shows."""
        turns, role = self._turns, message["role"]
        if (start := self._turn_to_join(message, was)) is None:
            if filler := self._missing_before(role):
                turns.append([filler])
            turns.append([message])
        else:
            turns[start] += [*(each for turn in turns[start + 1 :] for each in turn), message]
            del turns[start + 1 :]
        self._ends_with_moved = role != was
        if role != "system":
            self._last_speaker = len(turns) - 1
            had_calls = self._ends_with_calls and start is not None
            self._ends_with_calls = had_calls or "tool_calls" in message

    def joined(self) -> list[Entry]:
        return [turn[0] if len(turn) == 1 else _joined(turn) for turn in self._turns]

    @property
    def _speaker(self) -> str | None:
        return None if self._last_speaker is None else self._turns[self._last_speaker][0]["role"]

    def _turn_to_join(self, message: Entry, was: str) -> int | None:
        traits, role, last = self._traits, message["role"], len(self._turns) - 1
        is_adjacent = self._last_speaker == last
        if role == "system":
            return last if last >= 0 and not (is_adjacent or traits.takes_later_system) else None
        joins = False
        if (self._speaker, role) == ("tool", "user"):
            joins = was == "system" or not traits.takes_user_after_results
        elif self._speaker == role == "user":
            is_moved = is_adjacent and (role != was or self._ends_with_moved)
            joins = is_moved or not traits.takes_user_twice
        elif self._speaker == role == "assistant" and is_adjacent:
            has_calls = self._ends_with_calls or "tool_calls" in message
            keeps_text = not has_calls or traits.shows_text_beside_calls
            joins = keeps_text and not traits.takes_assistant_twice
        return self._last_speaker if joins else None

    def _missing_before(self, role: str) -> Entry | None:
        """An empty turn, to put between two that can't be joined."""
        traits, speaker = self._traits, self._speaker
        if self._ends_with_calls:
            is_missing = role == "user" and not traits.takes_user_after_calls
            # Mistral's refuse an assistant's turn that has nothing at all.
            return {"role": "assistant", "content": " "} if is_missing else None
        is_missing = role == "assistant" and (
            (speaker is None and not traits.takes_assistant_first)
            or (speaker == "assistant" and not traits.takes_assistant_twice)
        )
        return {"role": "user", "content": ""} if is_missing else None


def _joined(messages: list[Entry]) -> Entry:
    turn = {key: value for message in reversed(messages) for key, value in message.items()}
    for key in turn.keys() & {"content", *REASONING_KEYS}:
        turn[key] = BETWEEN_TEXTS.join(str(each[key]) for each in messages if each.get(key))
    if "tool_calls" in turn:
        turn["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return turn
