"""The responses and messages routes, as agents and their SDKs use them."""

import json

import anthropic
import openai
import pytest

from serve.harness import Server, ask, wait_for

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
ANTHROPIC_TOOL = {"name": "weather", "input_schema": SCHEMA}
QUESTION = [{"role": "user", "content": "Is it raining?"}]
THOUGHT = "<think>Let me see.</think>"
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('one system turn, first') }}{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def call(name="weather"):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}</tool_call>'


@pytest.fixture
def claude(server):
    settings = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", **settings) as opened:
        yield opened


@pytest.fixture
def client(server):
    settings = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", **settings) as opened:
        yield opened


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory, bundle):
    folder = tmp_path_factory.mktemp("strict")
    (folder / "strict.jinja").write_text(STRICT_TEMPLATE)
    with Server(folder, bundle, "--chat-template", folder / "strict.jinja") as server:
        yield server


def respond(client, streamed, **request):
    if not streamed:
        return client.responses.create(model="tiny", temperature=0, **request)
    with client.responses.stream(model="tiny", temperature=0, **request) as stream:
        return stream.get_final_response()


def message(claude, streamed, **request):
    request = {"model": "tiny", "max_tokens": 200, "extra_body": {"temperature": 0}} | request
    if not streamed:
        return claude.messages.create(**request)
    with claude.messages.stream(**request) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_carry_reasoning_a_call_and_its_result(client, script, streamed):
    script(THOUGHT + call())
    first = respond(client, streamed, input=QUESTION, tools=[FUNCTION])
    thought, made = first.output
    assert thought.content[0].text == "Let me see."
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Oslo"})

    script("It is.")
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "rain"}
    second = respond(client, streamed, input=[*QUESTION, *first.output, result], tools=[FUNCTION])
    assert (second.output_text, second.status) == ("It is.", "completed")
    assert second.usage.input_tokens > first.usage.input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_messages_carry_thinking_a_call_and_its_result(claude, script, streamed):
    script(THOUGHT + call())
    first = message(claude, streamed, messages=QUESTION, tools=[ANTHROPIC_TOOL])
    thought, made = first.content
    assert (thought.thinking, first.stop_reason) == ("Let me see.", "tool_use")
    assert (made.name, made.input) == ("weather", {"city": "Oslo"})

    script("It is. Take a coat.")
    result = {"type": "tool_result", "tool_use_id": made.id, "content": "rain"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    request = {"messages": [*QUESTION, *turns], "tools": [ANTHROPIC_TOOL]}
    second = message(claude, streamed, stop_sequences=[" Take"], **request)
    assert (second.content[0].text, second.stop_sequence) == ("It is.", " Take")
    counted = claude.messages.count_tokens(model="tiny", **request).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_every_route_gives_the_same_text(server, client, claude):
    expected = server.answer(ask("Is it raining?"))["choices"][0]["message"]["content"]
    cut = respond(client, False, input="Is it raining?", max_output_tokens=24)
    assert (cut.output_text, cut.incomplete_details.reason) == (expected, "max_output_tokens")
    cut = message(claude, False, messages=QUESTION, max_tokens=24)
    assert (cut.content[0].text, cut.stop_reason) == (expected, "max_tokens")


def test_each_sdk_gets_errors_in_its_own_form(server, client, claude):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(claude, False, messages=[{"role": "user", "content": "1" * 3000}])
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        respond(client, False, input="a", previous_response_id="resp_1")
    server.steer(fail_at=4)
    with pytest.raises(anthropic.APIStatusError, match="RuntimeError"):
        message(claude, True, messages=QUESTION)


def test_a_namespaced_function_is_called_and_a_hosted_tool_is_logged(server, script):
    tools = [
        FUNCTION,
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "tools": [FUNCTION]},
    ]
    script(call("sky.weather"))
    [made] = server.answer({"input": "a", "tools": tools, "temperature": 0}, RESPONSES)["output"]
    assert (made["namespace"], made["name"]) == ("sky", "weather")
    wait_for(lambda: "web_search" in server.log)


def test_instructions_and_developer_items_both_reach_a_strict_template(strict_server):
    items = [{"role": "developer", "content": "Be kind."}, *QUESTION]
    body = {"instructions": "Be brief.", "input": items, "max_output_tokens": 1}
    counted = strict_server.answer(body, RESPONSES)["usage"]["input_tokens"]
    joined = [{"role": "system", "content": "Be brief.\n\nBe kind."}, *QUESTION]
    assert counted == strict_server.answer({"messages": joined}, "/tokenize")["count"]


def test_a_billing_header_does_not_defeat_the_cache(server):
    for version in ("1", "2"):
        texts = [f"x-anthropic-billing-header: cch={version};", "Mind the tide. " * 40]
        system = [{"type": "text", "text": text} for text in texts]
        usage = server.answer({"system": system, "messages": QUESTION, "max_tokens": 1}, MESSAGES)[
            "usage"
        ]
    assert usage["cache_read_input_tokens"] > 5 * usage["input_tokens"]


def test_system_messages_after_results_keep_the_cached_start(strict_server):
    messages, cached = [{"role": "system", "content": "Be brief."}, *QUESTION], []
    for turn in range(5):
        made = {"id": f"c{turn}", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
        messages += [
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": made["id"], "content": "rain " * 10},
            {"role": "system", "content": f"Reminder {turn}."},
        ]
        usage = strict_server.answer(ask(messages=messages, max_tokens=1))["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
    assert cached == sorted(set(cached))


@pytest.mark.parametrize("route", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_runs_a_tool_and_reads_the_answer(server, script, route):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="unused")
    agent = Agent(
        getattr(models, route)("tiny", provider=provider), model_settings={"temperature": 0}
    )
    asked = []

    @agent.tool_plain
    def weather(city: str) -> str:
        asked.append(city)
        script("It is.")
        return "rain"

    script(call())
    assert agent.run_sync("Is it raining?").output == "It is."
    assert asked == ["Oslo"]
