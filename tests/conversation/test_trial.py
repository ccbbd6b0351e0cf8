"""Grammars and patterns are tried in another process, within limits."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conversation.helpers import shape_of, tool
from draftline.conversation.calls import TAGGED_JSON
from draftline.errors import OptionError
from draftline.sampling import trial
from draftline.sampling.schemas import enforceable, string_probe

SLOW_PATTERN = "(?i)" + r"[\s\S]" * 20_000
GRAMMAR = 'start: "a"'


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(trial, "_verdicts", OrderedDict())


@pytest.fixture
def runs(monkeypatch):
    """The limit in seconds of each trial that has run."""
    limits, run = [], subprocess.run

    def noted(*command, timeout, **settings):
        limits.append(timeout)
        return run(*command, timeout=timeout, **settings)

    monkeypatch.setattr(subprocess, "run", noted)
    return limits


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def test_all_of_a_schemas_patterns_share_one_trial(runs):
    good = [*(matching(f"^a{n}$") for n in range(50)), {"format": "date"}]
    schema = {"anyOf": [*good, matching("(?=a)"), {"format": "colour"}]}
    for _ in range(2):
        assert enforceable(schema, strict=False) == {"anyOf": [*good, {"type": "string"}, {}]}
    assert len(runs) == 1


def test_all_tools_and_their_grammar_share_one_limit(runs):
    tools = [tool(f"f{n}", v=matching(f"^a{n}$")) for n in range(20)]
    with trial.one_limit():
        assert trial.compiles_safely(shape_of(TAGGED_JSON, tools).grammar())
    assert trial.compiles_safely(GRAMMAR)
    patterns, grammar, next_request = runs
    assert grammar < patterns == next_request == trial.SECONDS


def test_a_slow_pattern_meets_the_limit(monkeypatch):
    monkeypatch.setattr(trial, "SECONDS", 0.5)
    with pytest.raises(OptionError, match="patterns are too complex"):
        enforceable(matching(SLOW_PATTERN), strict=False)
    with pytest.raises(OptionError, match="patterns are too complex"):
        shape_of(TAGGED_JSON, [tool("f", v=matching(SLOW_PATTERN))]).grammar()


def test_a_trial_that_ran_out_of_time_is_no_verdict(monkeypatch):
    with monkeypatch.context() as hurried:
        hurried.setattr(trial, "SECONDS", 0.001)
        assert not trial.compiles_safely(GRAMMAR)
    assert trial.compiles_safely(GRAMMAR)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_a_trial_that_was_killed_says_so_and_is_no_verdict(monkeypatch, tmp_path):
    (program := tmp_path / "killed.py").write_text("import os; os.kill(os.getpid(), 9)")
    with monkeypatch.context() as killing:
        killing.setattr(trial, "_PROGRAM", program)
        with pytest.raises(OptionError, match=r"killed.*again"):
            trial.compiles_safely(GRAMMAR)
    assert trial.compiles_safely(GRAMMAR)


def test_few_verdicts_are_kept_and_none_with_its_grammar(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_VERDICTS", 3)
    assert trial.verdicts([f'start: "{n}{"a" * 999}"' for n in range(9)]) == [True] * 9
    assert [len(key) for key in trial._verdicts] == [32] * 3


def test_few_trials_run_at_once(monkeypatch):
    running, counts = [], []
    full = threading.Barrier(trial.MOST_AT_ONCE, timeout=60)

    def run(command, **_):
        running.append(command)
        full.wait()
        counts.append(len(running))
        full.wait()
        running.pop()
        return subprocess.CompletedProcess(command, 0, b"[true]")

    monkeypatch.setattr(subprocess, "run", run)
    grammars = [f'start: "{n}"' for n in range(8 * trial.MOST_AT_ONCE)]
    with ThreadPoolExecutor(len(grammars)) as threads:
        assert all(threads.map(trial.compiles_safely, grammars))
    assert max(counts) == trial.MOST_AT_ONCE


def compiling_child(parent):
    """Its id, once it has read its grammar and begun."""
    while parent.poll() is None:
        for child in Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split():
            if len([*Path(f"/proc/{child}/task").iterdir()]) > 1:
                return int(child)
        time.sleep(0.02)
    raise AssertionError("no trial began")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, its own limit on time ends it")
def test_a_trial_ends_when_its_parent_is_killed(tmp_path):
    (grammar := tmp_path / "slow").write_text(string_probe("pattern", SLOW_PATTERN))
    program = (
        "from draftline.sampling import trial; trial.SECONDS = 3600; "
        f"trial.compiles_safely(open({str(grammar)!r}).read())"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            child = os.pidfd_open(compiling_child(parent))
        finally:
            parent.kill()
    has_ended = select.select([child], [], [], 20)[0]
    if not has_ended:
        signal.pidfd_send_signal(child, signal.SIGKILL)
    os.close(child)
    assert has_ended
