import shutil
from functools import cache

import pytest

from models.families import TOKENS, write_family
from support.tiny import transformers_logits


@pytest.fixture(scope="session")
def family_pair(tmp_path_factory):
    """family_pair(name) is a target, a draft, and transformers' logits for TOKENS."""

    @cache
    def pair(name):
        target = write_family(tmp_path_factory.mktemp(name), name)
        draft = write_family(tmp_path_factory.mktemp(name), name, noise=0.1)
        return target, draft, transformers_logits(target, TOKENS)

    return pair


@pytest.fixture
def checkpoint(tmp_path, tiny_target):
    """A tiny Llama that the test may change."""
    return shutil.copytree(tiny_target, tmp_path / "checkpoint")
