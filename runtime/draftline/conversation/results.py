"""Puts each tool's result where its call is. Most templates print no ids, so only its place tells
the model which call a result answers."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from draftline.conversation.calls.literals import to_json

Entry = dict[str, Any]
_NO_RESULT = "(no result was given)"
_MOST_QUOTED = 200


def with_results_in_order(messages: Sequence[Entry]) -> list[Entry]:
    """A result that answers one of the calls before it gets that call's `name` and id."""
    ordered: list[Entry] = []
    earlier: dict[str, str] = {}
    for said, replies in _rounds(messages):
        calls = [call for message in said for call in message.get("tool_calls", ())]
        earlier |= {str(call["id"]): _label(call) for call in calls if "id" in call}
        if calls:
            results = [reply for reply in replies if reply["role"] == "tool"]
            others = [reply for reply in replies if reply["role"] != "tool"]
            if results:  # nothing may come between the calls and their results
                said.sort(key=lambda message: "tool_calls" in message)
            ordered += [*said, *_matched(calls, results, earlier), *others]
        else:
            ordered += [*said, *(_labelled(reply, earlier) for reply in replies)]
    return ordered


def _rounds(messages: Sequence[Entry]) -> Iterator[tuple[list[Entry], list[Entry]]]:
    """The assistant's messages in a row, and all that follows until it speaks again."""
    said: list[Entry] = []
    replies: list[Entry] = []
    for message in messages:
        if message["role"] == "assistant" and replies:
            yield said, replies
            said, replies = [], []
        (said if message["role"] == "assistant" else replies).append(message)
    yield said, replies


def _matched(calls: list[Entry], results: list[Entry], known: dict[str, str]) -> list[Entry]:
    answers, unmatched = _by_id(calls, results)
    # Ids that match nothing at all were made up by the client, and say no more than no id does.
    trusts_ids = bool(answers) and all("id" in call for call in calls)
    without_id: list[Entry] = []
    strays: list[Entry] = []
    for result in unmatched:
        identity = _id_of(result)
        is_stray = identity is not None and (trusts_ids or identity in known)
        (strays if is_stray else without_id).append(result)
    strays += _by_name_or_place(calls, without_id, answers)
    # A gap is filled, or the result after it would seem to answer that call.
    count = len(calls) if strays else max(answers, default=-1) + 1
    matched = [_answer(calls[place], answers.get(place)) for place in range(count)]
    return matched + [_labelled(result, known) for result in strays]


def _by_id(calls: list[Entry], results: list[Entry]) -> tuple[dict[int, list[Entry]], list[Entry]]:
    """Calls that share an id take its results in turn, and the last takes any more."""
    places: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        if "id" in call:
            places[str(call["id"])].append(place)
    answers: dict[int, list[Entry]] = {}
    unmatched = []
    for result in results:
        if waiting := places.get(_id_of(result)):
            place = waiting.popleft() if len(waiting) > 1 else waiting[0]
            answers.setdefault(place, []).append(result)
        else:
            unmatched.append(result)
    return answers, unmatched


def _by_name_or_place(
    calls: list[Entry], results: list[Entry], answers: dict[int, list[Entry]]
) -> list[Entry]:
    """Adds to `answers`, and returns the results that no call is left for."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        if place not in answers:
            places[str(call["function"]["name"])].append(place)
    rest: deque[Entry] = deque()
    for result in results:
        if waiting := places.get(str(result.get("name"))):
            answers[waiting.popleft()] = [result]
        else:
            rest.append(result)
    for place in range(len(calls)):
        if rest and place not in answers:
            answers[place] = [rest.popleft()]
    return [*rest]


def _answer(call: Entry, results: list[Entry] | None) -> Entry:
    """Some templates name the function in its result, and OpenAI's clients send only an id."""
    results = results or [{"role": "tool", "content": _NO_RESULT}]
    answer = {**results[0], "content": "\n\n".join(result["content"] for result in results)}
    answer["name"] = answer.get("name") or call["function"]["name"]
    return answer | ({"tool_call_id": call["id"]} if "id" in call else {})


def _labelled(message: Entry, known: dict[str, str]) -> Entry:
    """A late result stays where it came, which keeps the cached start, and says what it answers."""
    if message["role"] != "tool" or (label := known.get(_id_of(message) or "")) is None:
        return message
    return {**message, "content": f"The result of the earlier call {label}:\n{message['content']}"}


def _label(call: Entry) -> str:
    label = f"{call['function']['name']} {to_json(call['function']['arguments'])}"
    return label if len(label) <= _MOST_QUOTED else f"{label[:_MOST_QUOTED]}..."


def _id_of(result: Entry) -> str | None:
    return str(identity) if (identity := result.get("tool_call_id")) else None
