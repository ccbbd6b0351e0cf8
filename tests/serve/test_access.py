"""Keys, web pages and host names, and what one client can see of another."""

import pytest

from draftline.serve.access import Access
from draftline.serve.errors import ApiError
from serve.harness import CHAT, COMPLETIONS, Server, ask

LONG = "Mind the tide. " * 12
BODIES = {
    CHAT: ask(LONG, max_tokens=1),
    COMPLETIONS: {"prompt": LONG, "max_tokens": 1},
    "/v1/responses": {"input": LONG, "max_output_tokens": 1},
    "/v1/messages": ask(LONG, max_tokens=1),
}


def cached(response):
    usage = response.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def test_cached_tokens_do_not_spell_a_prompt(server):
    server.answer(ask("My locker code is 7294, remember it.", max_tokens=1))
    guesses = [ask(f"My locker code is {digit}", max_tokens=1) for digit in "6789"]
    assert {cached(server.send(guess)) for guess in guesses} == {0}


@pytest.mark.parametrize("path", BODIES)
def test_every_route_takes_a_salt(server, path):
    first, other, again = (
        cached(server.send(BODIES[path] | {"cache_salt": path + salt}, path)) for salt in "aba"
    )
    assert first == other == 0 and again > 64


def test_each_key_in_a_file_works_and_shares_nothing(tmp_path, bundle):
    (tmp_path / "keys").write_bytes("# Ann\r\nfirst \r\n\r\n#old\r\nsecond".encode("utf-8-sig"))
    with Server(tmp_path, bundle, "--api-key-file", tmp_path / "keys") as server:
        replies = [
            server.send(BODIES[CHAT], Authorization=f"Bearer {key}")
            for key in ("first", "second", "first", "# Ann", "#old", "")
        ]
    assert [reply.status for reply in replies] == [200] * 3 + [401] * 3
    assert [cached(reply) > 0 for reply in replies[:3]] == [False, False, True]


@pytest.mark.parametrize(
    ("keys", "cause"), [("a\nb # Bob\n", "line 2"), ("Our keys\na", "line 1"), ("#a\n#b", "a key")]
)
def test_a_list_of_keys_with_words_in_it_is_refused(cli, tmp_path, bundle, keys, cause):
    (tmp_path / "keys").write_text(keys)
    status, _, err = cli("serve", bundle, "--api-key-file", tmp_path / "keys")
    assert status == 1 and cause in err and "Bob" not in err


@pytest.mark.parametrize("path", [*BODIES, "/tokenize", "/v1/models", "/metrics", "/"])
def test_a_foreign_page_or_name_gets_a_403_before_any_work(server, path):
    for headers in ({"Origin": "http://elsewhere.invalid"}, {"Host": "elsewhere.invalid"}):
        response = server.send(BODIES.get(path), path, **headers)
        assert response.status == 403 and "--allow-" in response.json()["error"]["message"]
    assert server.passes == []


OPEN, KEYED, PUBLIC = Access(), Access(keys=["k"]), Access(is_on_loopback=False)
NAMED = Access(keys=["k"], hosts=["box.lan"], is_on_loopback=False)


@pytest.mark.parametrize(
    ("access", "headers", "is_served"),
    [
        *(
            (OPEN, {"host": h}, True)
            for h in ("LocalHost:80", "a.localhost", "[::1]:80", "127.0.0.2")
        ),
        *(
            (OPEN, {"host": h}, False)
            for h in ("localhost.a.invalid", "xlocalhost", "192.0.2.1", "[")
        ),
        (OPEN, {"host": "a.invalid@localhost"}, False),
        (OPEN, {"host": "a.invalid", "origin": "http://a.invalid"}, False),
        (OPEN, {"host": "localhost:80", "origin": "http://localhost:80"}, True),
        (OPEN, {"host": "localhost:80", "origin": "http://localhost:81"}, False),
        (OPEN, {"host": "localhost", "origin": "null"}, False),
        (KEYED, {"host": "a.invalid"}, True),
        (KEYED, {"host": "localhost", "origin": "http://a.invalid"}, False),
        (KEYED, {"host": "up", "origin": "https://box.lan", "sec-fetch-site": "same-origin"}, True),
        (PUBLIC, {"host": "a.invalid"}, True),
        (NAMED, {"host": "box.lan.:80"}, True),
        (NAMED, {"host": "192.0.2.1:80"}, True),
        (NAMED, {"host": "a.invalid"}, False),
        (Access(hosts=["*"]), {"host": "a.invalid"}, True),
        (Access(origins=["*"]), {"host": "localhost", "origin": "http://a.invalid"}, True),
    ],
)
def test_which_sources_are_served(access, headers, is_served):
    if is_served:
        assert access.check_source(headers) is None
    else:
        with pytest.raises(ApiError) as refusal:
            access.check_source(headers)
        assert refusal.value.status == 403


def test_allow_host_adds_names(tmp_path, bundle, cli):
    with Server(tmp_path, bundle, "--allow-host", "Box.lan:80,b.lan") as server:
        names = ("box.lan", "b.lan:1", "localhost", "c.lan")
        assert [server.get("/health", Host=n).status for n in names] == [200, 200, 200, 403]
    assert "--allow-host takes a name" in cli("serve", bundle, "--allow-host", "http://a/")[2]
