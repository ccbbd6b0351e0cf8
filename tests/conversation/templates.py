"""A small template in each family's manner, and the form that it should be found to use."""

_TOOLS = "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
_ARGUMENTS = "{{ f.arguments | tojson }}"
_PAIRS = "{% for key, value in f.arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_SHORT_ID = (
    "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
)
_ALTERNATION = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)
TURNS_BESIDE_CALLS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}{% endif %}"
    "{% endfor %}"
)
ONE_LEADING_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ raise_exception('the system message must be first') }}{% endfor %}"
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for key, item in v | dictsort %}{{ key }}:{{ show(item) }}{{ '' if loop.last else ',' }}"
    '{% endfor %}{{ "}" }}{% elif v is sequence %}[{% for item in v %}{{ show(item) }}'
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v if v is none else v | tojson }}"
    "{% endif %}{% endmacro %}"
)


def template(call="", before="", after="", start=_TOOLS, prompt_end=""):
    calls = (
        f"{{% if m.tool_calls %}}{before}{{% for call in m.tool_calls %}}"
        f"{{% set f = call.function %}}{call}{{% endfor %}}{after}{{% endif %}}"
    )
    return (
        start
        + "{% for m in messages %}<s>{{ m.role }}\n{{ m.tools }}{{ m.content }}"
        + calls * bool(call)
        + "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n"
        + prompt_end
        + "{% endif %}"
    )


def _object(key, more=""):
    return f'{{"name": "{{{{ f.name }}}}", "{key}": {_ARGUMENTS}{more}}}'


TEMPLATES = {
    "qwen": ("tagged JSON", template(f"<tool_call>\n{_object('arguments')}\n</tool_call>")),
    "arguments as text": (
        "tagged JSON",
        template(
            '<tool_call>{"name": "{{ f.name }}", "arguments": {{ "" + f.arguments }}}</tool_call>'
        ),
    ),
    "llama3": ("bare JSON", template(_object("parameters"))),
    "mistral-nemo": (
        "Mistral's list",
        template(
            _SHORT_ID + _object("arguments", ', "id": "{{ call.id }}"') + _COMMA,
            "[TOOL_CALLS][",
            "]",
        ),
    ),
    "ministral3": ("Mistral", template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS)),
    "mistral-small": (
        "Mistral",
        template(_SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]" + _ARGUMENTS),
    ),
    "granite3": (
        "Granite",
        template(start=_TOOLS + "{% if tools %}Begin with <|tool_call|>.{% endif %}"),
    ),
    "phi4-mini": ("Phi", template(start="{# <|tool|> <|/tool|> #}")),
    "smollm3": (
        "tagged JSON",
        template(start=_TOOLS + "{% if tools %}Use <tool_call> tags.{% endif %}"),
    ),
    "qwen3.5": (
        "XML",
        template(
            "<tool_call>\n<function={{ f.name }}>\n" + _PAIRS + "<parameter={{ key }}>\n"
            "{{ value | tojson if value is iterable and value is not string else value }}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>",
            start=ONE_LEADING_SYSTEM + _TOOLS,
        ),
    ),
    "gemma4": (
        "Gemma",
        template(
            "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
            start=_GEMMA_VALUE + _TOOLS,
        ),
    ),
    "lfm2": (
        "LFM2",
        template(
            "{{ f.name }}("
            + _PAIRS
            + "{{ key }}={{ value | tojson if value is string else value }}"
            + _COMMA
            + "{% endfor %})"
            + _COMMA,
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
        ),
    ),
    "smollm2": ("tagged JSON", template(start="").replace("{{ m.tools }}", "")),
    "gemma3": ("tagged JSON", template(start=_ALTERNATION).replace("{{ m.tools }}", "")),
    "an unknown form": ("tagged JSON", template("<invoke {{ f.name }}>" + _ARGUMENTS)),
}
