import shutil
from functools import cache
from types import SimpleNamespace

import pytest

from draftline.drafters import one_pass, proposals, recurrent
from heads import independent, published
from models.families import turn_into_mimo
from support.bundles import export
from support.tiny import write_checkpoint


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A target, the same as a MiMo with its MTP module, and a checkpoint of each other head."""
    folder = tmp_path_factory.mktemp("heads")
    target = write_checkpoint(folder / "target", **published.TARGET)
    mimo = shutil.copytree(target, folder / "mimo")
    others = ("medusa", "eagle3", "dspark", "dflash")
    tensors = {name: getattr(published, name)(folder / name) for name in others}
    tensors["mtp"] = turn_into_mimo(mimo)
    return SimpleNamespace(
        target=target,
        mimo=mimo,
        heads={name: str(folder / name) for name in others},
        tensors=tensors,
        model=independent.Target(target),
    )


@pytest.fixture(scope="session")
def head_bundle(tmp_path_factory, sources):
    """head_bundle(precision, device) holds all five heads. Tests share it."""

    @cache
    def bundle(precision, device="cpu"):
        folder = tmp_path_factory.mktemp("bundles") / precision
        return export(folder, sources.mimo, precision=precision, device=device, **sources.heads)

    return bundle


@pytest.fixture
def proposed(monkeypatch):
    """Each text and drafted path that a head extends, with its logits and its confidence."""
    calls = []

    def record(tree, node, drafter, logits, confidence=None):
        drafts = [step.token for step in node.path()]
        calls.append((tuple(tree.tokens), drafts, logits.full().copy(), confidence))
        proposals.propose(tree, node, drafter, logits, confidence=confidence)

    for module in (one_pass, recurrent):
        monkeypatch.setattr(module, "propose", record)
    return calls
