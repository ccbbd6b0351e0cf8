"""The forms in which models write tool calls."""

from draftline.conversation.calls.form import Form
from draftline.conversation.calls.gemma import GemmaCalls
from draftline.conversation.calls.json_calls import BareJsonCalls, JsonCalls, NamedJsonCalls
from draftline.conversation.calls.python import PythonCalls
from draftline.conversation.calls.xml import XmlCalls

TAGGED_JSON = JsonCalls("<tool_call>", "</tool_call>", hint="<tool_call>")
"""Qwen's, SmolLM3's and Granite 4's, and the one that is taught to a model that has none."""

FORMS: dict[str, Form] = {
    "tagged JSON": TAGGED_JSON,
    "XML": XmlCalls("<tool_call>", "</tool_call>"),
    "Phi": JsonCalls("<|tool_call|>", "<|/tool_call|>", hint="<|/tool|>", in_list=True),
    "Granite": JsonCalls("<|tool_call|>", hint="<|tool_call|>", in_list=True),
    "Mistral's list": JsonCalls("[TOOL_CALLS]", in_list=True, needs_short_ids=True),
    "Mistral": NamedJsonCalls("[TOOL_CALLS]", needs_short_ids=True),
    "Gemma": GemmaCalls("<|tool_call>", "<tool_call|>", quote='<|"|>'),
    "FunctionGemma": GemmaCalls("<start_function_call>", "<end_function_call>", quote="<escape>"),
    "LFM2": PythonCalls(
        "<|tool_call_start|>", "<|tool_call_end|>", hint="<|tool_list_start|>", in_list=True
    ),
    "bare JSON": BareJsonCalls(""),
}
