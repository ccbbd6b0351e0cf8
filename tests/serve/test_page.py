"""The chat page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from serve.harness import Server, wait_for

CHROMIUM = shutil.which("chromium")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def page(browser, server):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("tiny")
    page.fill("#max-tokens", "80")
    yield page
    page.close()
    assert problems == []


def send(page, text, button="#send"):
    page.fill("#message", text)
    page.click(button)


def test_markup_stays_text_and_the_next_turn_has_the_history(page, script):
    script(MARKUP)
    send(page, MARKUP)
    expect(page.locator(".text")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(1)  # the hint's own
    assert page.title() == "Draftline"
    expect(page.locator("#send")).to_be_enabled()
    with page.expect_request("**/chat/completions") as sent:
        page.fill("#message", "More")
        page.press("#message", "Enter")
    assert [m["content"] for m in sent.value.post_data_json["messages"]] == [MARKUP, MARKUP, "More"]


def test_compare_colours_tokens_and_finds_the_same_text(page):
    page.fill("#temperature", "0.3")
    send(page, "the sea, " * 20, "#compare")
    expect(page.locator(".verdict")).to_have_text(
        re.compile(r"The same 80 tokens. Speculation (on|off) was faster")
    )
    on, off = page.locator(".answer").all()
    assert on.locator(".text").text_content() == off.locator(".text").text_content()
    assert off.locator("span:not([data-source=target])").count() == 0
    colours = page.locator("#legend span").evaluate_all(
        "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    )
    assert len(set(colours)) == 3


def test_figures_are_live_and_stop_cancels_the_work(page, server):
    cancelled = server.metric("draftline_requests_total", outcome="cancelled")
    page.select_option("#drafter", "lookup")
    page.fill("#max-tokens", "500")
    server.steer(hold_at=20, script=[50] * 500)
    send(page, "Go")
    expect(page.locator(".figures")).to_have_text(
        re.compile(r"tokens/s .* \d+% of the answer was guessed")
    )
    expect(page.locator(".text [data-source=lookup]").first).to_be_visible()
    page.click("#stop")
    expect(page.locator("#send")).to_be_enabled()
    server.steer()
    wait_for(lambda: server.metric("draftline_requests_total", outcome="cancelled") > cancelled)


def test_the_legend_is_plain_and_the_share_is_the_coloured_one(page, script):
    expect(page.locator("#legend")).to_contain_text("guessed from earlier text")
    script("the sea, " * 8)
    send(page, "the sea, " * 8)
    expect(page.locator("#status")).to_contain_text("the sea")
    figures = page.locator(".figures").text_content()
    tokens, share = map(int, re.match(r"(\d+) tokens.* (\d+)% of", figures).groups())
    coloured = page.locator(".text span:not([data-source=target])").count()
    assert coloured and abs(share * tokens / 100 - coloured) <= 1.5  # the end token has no text


def test_a_late_stop_loses_nothing_and_clearing_can_be_undone(page, script):
    script("Yes.")
    send(page, "Well?")
    expect(page.locator("#status")).to_contain_text("Yes.")
    page.dblclick("#stop", force=True)
    expect(page.locator(".text")).to_have_text("Yes.")
    page.click("#clear")
    expect(page.locator(".text")).to_have_count(0)
    page.click("#undo")
    expect(page.locator(".text")).to_have_text("Yes.")


def test_a_reload_keeps_the_conversation_and_a_stopped_answer_is_marked(page, server):
    server.steer(hold_at=4, script=[50] * 80)
    page.select_option("#drafter", "none")
    send(page, "Go")
    expect(page.locator(".text span").first).to_be_visible()
    page.click("#stop")
    expect(page.locator(".note")).to_have_text("Stopped")
    written = page.locator(".text").text_content()
    page.reload()
    expect(page.locator(".text")).to_have_text(written)
    expect(page.locator(".note")).to_have_text("Stopped")


def test_code_is_rendered_and_can_be_copied(page, script):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    script("Use **this**:\n```py\nif a <b: go()\n```")
    send(page, "Code?")
    expect(page.locator("#status")).to_contain_text("go()")
    expect(page.locator(".text strong")).to_have_text("this")
    page.click(".copy")
    expect(page.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").strip() == "if a <b: go()"


def test_the_keyboard_keeps_its_focus_and_the_answer_is_announced(page, script):
    script("Yes.")
    page.fill("#message", "Well?")
    page.press("#send", "Enter")
    expect(page.get_by_role("status")).to_contain_text("Yes.")
    expect(page.locator("#send")).to_be_focused()


def test_a_full_context_gets_advice_and_the_message_is_kept(page):
    send(page, "1" * 3000)
    expect(page.locator("#error")).to_contain_text("clear the conversation")
    expect(page.locator("#message")).to_have_value("1" * 3000)


def test_a_stopped_service_is_named_and_no_typing_is_lost(page, tmp_path, bundle):
    with Server(tmp_path, bundle) as doomed:
        page.goto(doomed.url)
        doomed.steer(hold_at=1)
        send(page, "First")
        wait_for(lambda: doomed.passes)
        page.fill("#message", "Second")
    expect(page.locator("#error")).to_contain_text("is still running")
    expect(page.locator("#message")).to_have_value("First\n\nSecond")


def test_the_page_asks_for_a_key_and_a_wrong_one_leaves_the_focus(page, tmp_path, bundle):
    with Server(tmp_path, bundle, DRAFTLINE_API_KEY="sesame") as guarded:
        page.goto(guarded.url)
        page.fill("#key", "barley")
        with page.expect_response("**/v1/models"):
            page.press("#key", "Enter")
        expect(page.locator("#error")).to_contain_text("API key")
        expect(page.locator("#key")).to_be_focused()
        page.fill("#key", "sesame")
        page.fill("#max-tokens", "5")
        send(page, "Hello")
        expect(page.locator(".figures")).to_contain_text("5 tokens")
