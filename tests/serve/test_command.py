"""`draftline serve`, unsteered: its flags and its key."""

import socket
import subprocess
import sys

import pytest

from serve.harness import Server, ask

KEY = "open-sesame"


@pytest.mark.parametrize("source", ["file", "environment"])
def test_a_key_guards_the_api_and_stays_out_of_the_log(tmp_path, tiny_bundle, source):
    (tmp_path / "key").write_text(f"\ufeff{KEY}\r\n")
    flags = ["--api-key-file", tmp_path / "key"] if source == "file" else []
    variable = "overridden" if source == "file" else KEY
    flags += ["--model-name", "org/name"]
    with Server(
        tmp_path, tiny_bundle(), *flags, steered=False, DRAFTLINE_API_KEY=variable
    ) as server:
        for header in ("", "Bearer", f"Basic {KEY}", f"Bearer {KEY}x", "Bearer overridden", "é é"):
            response = server.send(ask(), Authorization=header)
            assert (response.status, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert server.get("/v1/models").status == 401
        right = {"Authorization": f"Bearer {KEY}"}
        assert server.send(ask(), **right).json()["model"] == "org/name"
        assert server.get("/v1/models/org/name", **right).status == 200
        assert {server.get(path).status for path in ("/", "/health", "/ready", "/metrics")} == {200}
        assert KEY not in server.log
        for path in ("/v1/messages", "/v1/responses", "/tokenize", "/detokenize"):
            assert server.send(ask(), path).status == 401
        assert server.send(ask(), "/v1/messages", **{"x-api-key": KEY}).status == 200


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "TAKEN"], "can't listen"),
        (["--port", "70000"], "--port"),
        (["--api-key-file", "empty"], "must hold a key"),
        (["--api-key-file", "missing"], "can't read"),
    ],
)
def test_a_bad_flag_is_one_line_before_the_bundle_is_read(tmp_path, flags, cause):
    (tmp_path / "empty").write_text("\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        command = [sys.executable, "-m", "draftline", "serve", "no-bundle", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and cause in done.stderr
