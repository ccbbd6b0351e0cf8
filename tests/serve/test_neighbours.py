"""One request can't hurt the others."""

import json
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

import draftline
from draftline.api.pipeline import open_streams
from draftline.api.prompts import PromptEncoder
from draftline.sampling.grammar import Grammar
from serve.harness import COMPLETIONS, Client, Server, ask, free_port, is_listening, wait_for
from support.bundles import open_parts

LARGE = {"prompt": "a", "n": 32, "max_tokens": 300, "logprobs": 20, "ignore_eos": True}


def unread(server, body):
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_an_unread_reply_keeps_its_place_until_it_times_out(tmp_path, bundle, stream):
    with Server(tmp_path, bundle, "--max-queue", 0, UNREAD_SECONDS="5") as server:
        with unread(server, LARGE | {"stream": stream}):
            wait_for(lambda: server.metric("draftline_requests_total") == LARGE["n"])
            assert server.send(ask()).status == 429
            wait_for(lambda: server.send(ask()).status == 200)
        assert "Traceback" not in server.log


def test_a_message_with_every_private_character_is_answered(bundle):
    text = "</s>" + "".join(map(chr, range(0xF0000, 0xFFFFE)))
    with draftline.load(bundle) as pipeline:
        assert text in pipeline.detokenize(pipeline.tokenize([{"role": "user", "content": text}]))


def test_a_schema_is_compiled_once_for_a_call(bundle, monkeypatch):
    compiled, compile_ = [], Grammar.compile
    monkeypatch.setattr(Grammar, "compile", lambda *given: compiled.append(0) or compile_(*given))
    parts = open_parts(bundle)
    options = draftline.Options(json_schema={"type": "boolean"}, temperature=2, seed=0)
    prompts = [PromptEncoder(parts.tokenizer).encode(text, options) for text in "ab"]
    streams = open_streams(parts.pipeline, prompts, options, 8)
    assert {"".join(chunk.text for chunk in stream) for stream in streams} == {"true", "false"}
    parts.pipeline.generate_many(["a", "b"], options)
    assert len(compiled) == 2


@pytest.mark.parametrize(("hard", "least"), [(256, 90), (4096, 300)])
def test_the_connection_limit_fits_the_descriptors(tmp_path, bundle, hard, least):
    port, statuses = free_port(), []
    command = [sys.executable, "-m", "draftline", "serve", bundle, "--port", str(port)]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            command,
            stderr=log,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)),
        ) as process,
        ExitStack() as held,
    ):
        held.callback(process.kill)
        wait_for(lambda: is_listening(port))
        for _ in range(300):
            held.callback((connection := Client(port).begin(None, "/health")).close)
            statuses.append(connection.getresponse().status)
    assert statuses.count(200) >= least and set(statuses) <= {200, 503}
    assert "Too many open files" not in (tmp_path / "log").read_text()
