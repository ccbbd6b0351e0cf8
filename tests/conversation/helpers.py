"""Prompts, grammars and parsing, with no model."""

import json

from llguidance import LLMatcher, LLTokenizer

from draftline.conversation.answer_shape import AnswerShape
from draftline.conversation.messages import checked_message, fit_messages
from draftline.conversation.reader import AnswerReader
from draftline.conversation.tools import offered_tools
from draftline.conversation.traits import Traits
from draftline.engine.results import Chunk, whole_calls
from draftline.inputs.options import Options
from draftline.text.chat import ChatTemplate

BYTES = LLTokenizer("byte")


def tool(name, required=(), strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": name, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*calls):
    made = [
        {
            "id": f"call_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for n, (name, arguments) in enumerate(calls)
    ]
    return said("assistant", None, tool_calls=made)


def traits_of(source, added_tokens=()):
    return Traits(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), added_tokens)


def rendered(traits, messages, **variables):
    fitted = fit_messages(
        traits, [checked_message(*entry) for entry in enumerate(messages)], variables
    )
    return traits._template.render(fitted, **variables)


def shape_of(form, tools, **options):
    fields = {
        name: options.pop(name)
        for name in ("schema", "thinking", "is_thinking", "may_think")
        if name in options
    }
    return AnswerShape(offered_tools(Options(tools=tools, **options)), form, **fields)


def matcher_of(shape):
    matcher = LLMatcher(BYTES, shape.grammar(), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(shape, text):
    return accepts(matcher_of(shape), text)


def accepts(start, text):
    matcher, ids = start.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def split(shape, *pieces):
    """The reasoning, the text, the calls, and whether it ended on one."""
    splitter, chunks = AnswerReader(shape), []
    for index, piece in enumerate(pieces, 1):
        parts = splitter.push(piece, is_last=index == len(pieces))
        chunks.append(Chunk(parts.text, 0, "", None, parts.reasoning, parts.tool_calls))
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in whole_calls(chunks)
    ]
    texts = ("".join(getattr(chunk, name) for chunk in chunks) for name in ("reasoning", "text"))
    return *texts, calls, splitter.ended_on_call


def split_every_way(shape, text):
    whole = split(shape, text)
    assert split(shape, *text, "") == whole
    assert all(split(shape, text[:at], text[at:]) == whole for at in range(len(text)))
    return whole


def calls_in(shape, text):
    *_, calls, ended = split_every_way(shape, text)
    assert ended
    return [(name, json.loads(arguments)) for name, arguments in calls]
