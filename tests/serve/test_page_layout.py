"""The layout of an answer's Markdown, and the route that the page gets it from."""

import asyncio
import re
import threading

import pytest
from fastapi import Request
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.serve import page_routes
from draftline.serve.errors import ApiError
from draftline.serve.page.layout import lay_out
from draftline.serve.page_routes import MARKDOWN_CHARACTERS, WAITING_LAYOUTS
from serve.harness import Server

UNFENCED = [
    "int *a, *b;",
    "Declare int *a, b*c and char **argv, int** x first.",
    "It is 2**3 + 4**2, or a*b*c.",
    "Call __init__ or _private_ with f(*args, **kwargs) and (*p)*(q).",
    r"Open C:\Users\*\_x or \\host\[1], and match \d+\.\d+\*",
    "Use List<T>, <std::vector>, <a@b.co> and &amp; or &#35;",
    "Run handlers[0](event) and [x](javascript:go()) and [y]()",
    "[key]: http://example.com",
    "Match *.py, **/*.js and src/** or *test*",
    "# add them\ndef add(a, b):\n    # the sum\n    c = a + b\n\n\n    return c",
    "/*\n * Swaps **two** values.\n */\nvoid swap(int *a, int *b) {\n\t*a ^= *b;\n}",
    "- old line\n+ new line\n  same line",
    "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-**a**\n+`b`",
    ">>> 2 **3** 4\n>>> print(`x`)",
    "echo `date` > log",
    "items:\n  - a\n  - b",
    "  two spaces\n      six spaces\\\n\ta tab",
    "Title\n=====",
    "> 5 apples",
    "crlf\r\nand \0 and 😀 *",
]
PIECES = [
    *"\n\n\n  \t\r\0`*_|-+>#[]()\\<&!:~=;a1é😀\u2028\x0b\xa0",
    *(
        "```",
        "**",
        "- ",
        "1. ",
        "    ",
        "\n\n",
        "|-|-|\n",
        "|a|b|\n",
        "](http://x)",
        "x = 1",
        "---",
    ),
]


def ranges(nodes):
    for node in nodes:
        if isinstance(node, dict):
            yield from [node["caption"]] if "caption" in node else []
            yield from ranges(node["children"])
        else:
            yield node


def sketch(text, nodes=None):
    """The layout, with each element as tag(children)."""
    return "".join(
        f"{node['tag']}({sketch(text, node['children'])})"
        if isinstance(node, dict)
        else text[slice(*node)]
        for node in (lay_out(text) if nodes is None else nodes)
    )


@pytest.mark.parametrize("text", UNFENCED)
def test_unfenced_code_is_as_written(text):
    assert "".join(text[start:end] for start, end in ranges(lay_out(text))) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**Note:** use `a*b`, *now*.", "p(strong(Note:) use code(a*b), mark(*)em(now)mark(*).)"),
        ("这是**重点**内容", "p(这是strong(重点)内容)"),
        ("## Plan\n\nOne\n\n---\n\n> Two", "h2(mark(## )Plan)p(One)hr()blockquote(> Two)"),
        (
            "Like so:\n# sum\nx = 1\nThat is **all**.",
            "p(Like so:)pre(# sum\nx = 1)p(That is strong(all).)",
        ),
        (
            "3. a\n   + b\n3. c",
            "ol(li(mark(3.)div(p(a)ul(li(mark(+)div(p(b))))))li(mark(3.)div(p(c))))",
        ),
        ("- a\n  ```\n  if x:\n  \ty\n  ```", "ul(li(mark(-)div(p(a)pre(if x:\n\ty))))"),
        ("````md\n```\nx\n```\n````", "pre(```\nx\n```)"),
        ("```py\nstill open", "pre(still open)"),
        ("a|b\n-|-:\n-1|x \\| y", "table(tr(th(a)th(b))tr(td(-1)td(x | y)))"),
        ("|a|b|\n|-|-|\n|`x||y`|or|", "pre(|a|b|\n|-|-|\n|`x||y`|or|)"),
        ("![a cat](https://x.test/c.png)", "p(!a(a cat))"),
    ],
)
def test_markdown_is_laid_out(text, expected):
    assert sketch(text) == expected


@settings(max_examples=1500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_text_is_in_order_and_only_markup_is_hidden(text):
    at = 0
    for start, end in [*ranges(lay_out(text)), (len(text), len(text))]:
        assert at <= start <= end <= len(text)
        hidden = re.sub(r"\]\(http://x\S*\)", "", text[at:start])
        assert re.fullmatch(r"([\s`~|:\[\\_*-])*", hidden)
        at = end


@pytest.mark.parametrize(
    "text",
    [
        "|a" * 300 + "\n" + "|-" * 300 + "\n" + "x\n" * 300,
        "[" * 3000,
        "*" * 3000 + "a" + "*" * 3000,
        "- " * 3000 + "deep",
    ],
    ids=["padded table", "brackets", "emphasis", "lists"],
)
def test_a_text_made_to_be_costly_comes_back_as_one_range(text):
    assert [span for span in ranges(lay_out(text)) if span[0] < span[1]] == [(0, len(text))]


def test_the_route_needs_the_key_has_a_limit_and_logs_no_text(tmp_path, bundle):
    with Server(tmp_path, bundle, DRAFTLINE_API_KEY="sesame") as server:

        def post(text, key="sesame"):
            return server.send({"text": text}, "/markdown", Authorization=f"Bearer {key}")

        assert sketch("**secret**", post("**secret**").json()["blocks"]) == "p(strong(secret))"
        assert post("secret", "barley").status == 401
        assert post(["secret"]).status == 400
        assert post("secret".ljust(MARKDOWN_CHARACTERS)).status == 200
        assert post("secret".ljust(MARKDOWN_CHARACTERS + 1)).status == 413
        assert server.get("/layout.py").status == 404
        assert "secret" not in server.log


def test_layouts_leave_the_loop_free_and_only_so_many_wait(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(page_routes, "lay_out", lambda text: [released.wait(60)])
    (route,) = page_routes.page_api_routes().routes

    async def receive():
        return {"type": "http.request", "body": b'{"text": "a"}'}

    async def crowd():
        requests = [
            Request({"type": "http", "headers": []}, receive) for _ in range(WAITING_LAYOUTS + 1)
        ]
        tasks = [asyncio.create_task(route.endpoint(request)) for request in requests]
        (refused,), waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        released.set()
        return refused.exception(), await asyncio.gather(*waiting)

    refusal, replies = asyncio.run(crowd())
    assert isinstance(refusal, ApiError) and refusal.status == 429
    assert [reply.body for reply in replies] == [b'{"blocks":[true]}'] * WAITING_LAYOUTS
