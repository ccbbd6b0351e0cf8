"""Mixed traffic from eight clients, on a small cache. --long runs the full soak."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import draftline
from serve.harness import Server, ask, content, streamed_content, wait_for

BAD_BODIES = [b"{", b"[" * 100_000, ask(n=0), ask("1" * 5000), ask(temperature="hot")]
KINDS = ["whole", "whole", "stream", "stream", "leave", "leave midway", "half a body", "bad"]


def make_case(number):
    """Every request is new, so that anything kept for each one would show as growth."""
    dice = random.Random(number)
    options = {
        "seed": number,
        "temperature": dice.choice([0, 1]),
        "max_tokens": dice.randint(1, 40),
    }
    request = ask(f"{number} " + "the sea, " * dice.randrange(60), **options)
    request["drafter"] = dice.choice(["auto", "model", "lookup"])
    request["draft_length"] = dice.choice([None, 2, 7])
    request["logprobs"] = dice.random() < 0.3
    if dice.random() < 0.1:
        options["json_schema"] = {"type": "array", "items": {"enum": [number, "sea"]}}
        request["response_format"] = {"type": "json_object", "schema": options["json_schema"]}
    if dice.random() < 0.2:
        request["prediction"] = {"type": "content", "content": request["messages"][0]["content"]}
    return dice.choice(KINDS), request, options


def test_mixed_traffic_gives_no_wrong_answer_hang_or_growth(tmp_path, bundle, long_run):
    def visit(number):
        kind, request, options = make_case(number)
        if kind in ("whole", "stream"):
            expected = pipeline.generate(request["messages"], drafter="none", **options).text
            if kind == "whole":
                assert content(server.answer(request)) == expected
            else:
                assert streamed_content(server.events(request)) == expected
        elif kind == "bad":
            assert server.send(BAD_BODIES[number % len(BAD_BODIES)]).status == 400
        elif kind == "half a body":
            server.begin(b'{"messages": ', **{"Content-Length": "100"}).close()
        else:
            connection = server.begin(request | {"max_tokens": 900, "stream": kind != "leave"})
            if kind == "leave midway":
                with connection.getresponse() as response:
                    assert response.readline().startswith((b"data: ", b": waiting"))
            connection.close()
        return kind

    def run(numbers):
        with ThreadPoolExecutor(8) as clients:
            kinds = Counter(clients.map(visit, numbers))
        wait_for(server.is_idle)
        memory = server.metric("process_resident_memory_bytes") / 2**20
        print(f"{len(numbers)} requests, {dict(kinds)}: {memory:.1f} MiB")
        return memory

    with (
        Server(tmp_path, bundle, "--cache-slots", 1, steered=False) as server,
        draftline.load(bundle, threads=1) as pipeline,
    ):
        # The allocators' pools grow for a while, and a short run ends before they have stopped.
        batch, most_growth = (750, 2) if long_run else (60, 8)
        warm = run(range(2 * batch))
        later = [run(range(n * batch, (n + 1) * batch)) for n in range(2, 6 if long_run else 4)]
        assert later[-1] - warm < most_growth
        assert server.metric("draftline_cache_tokens", state="used") == 0
        assert server.metric("draftline_pass_requests_total") > server.metric(
            "draftline_passes_total"
        )
        assert server.get("/health").status == 200
        assert "ERROR" not in server.log
