import shutil
from itertools import count

import pytest

from support.bundles import export
from support.tiny import write_checkpoint

TICK = 0.05


@pytest.fixture(scope="session")
def untrained(tmp_path_factory, tiny_target):
    """A bundle whose draft is often wrong."""
    folder = tmp_path_factory.mktemp("untrained")
    return export(folder / "bundle", tiny_target, write_checkpoint(folder / "draft", noise=0.4))


@pytest.fixture
def bundle(untrained, tmp_path):
    return shutil.copytree(untrained, tmp_path / "bundle")


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(f"story {number} about the sea" for number in range(200)))
    return path


@pytest.fixture
def train(cli, bundle, prompts, monkeypatch):
    """train(method, *flags) runs the command. Time passes only when the job reads its clock."""
    ticks = count()
    monkeypatch.setattr("draftline_cli.train.perf_counter", lambda: TICK * next(ticks))

    def run(method, *flags):
        defaults = ("--prompts", prompts, "--minutes", 0.2, "--max-tokens", 24, "--device", "cpu")
        return cli("train", method, bundle, *defaults, "--threads", 1, *flags)

    return run
