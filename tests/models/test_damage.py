"""Every load reads every byte of the weights, of new bundles and of released ones."""

import os
import shutil
from pathlib import Path

import pytest

import draftline
from draftline.bundle import checksums
from draftline.bundle.checksums import describe_file, is_intact
from draftline.errors import BundleError
from support.bundles import export

RELEASED = Path(__file__).parents[1] / "releases" / "8fa1eff"


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "draftline" / "checksums"


@pytest.fixture
def slow_checks(monkeypatch):
    """The files that a load took the SHA-256 of."""
    names = []
    monkeypatch.setattr(
        checksums, "describe_file", lambda path: names.append(path.name) or describe_file(path)
    )
    return names


def damage(path, kind):
    """It keeps the size and the date, as a failing disk does."""
    content, before = bytearray(path.read_bytes()), path.stat()
    if kind == "half zeroed":
        content[len(content) // 2 :] = bytes(len(content) - len(content) // 2)
    else:
        content[kind] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_refused(folder, role, **settings):
    with pytest.raises(BundleError, match=rf"{role}\.weights has changed"):
        draftline.load(folder, threads=1, **settings)


@pytest.mark.parametrize("kind", ["half zeroed", 0, -1])
@pytest.mark.parametrize("role", ["target", "draft"])
def test_damage_after_a_sound_load_is_caught(role, kind, tiny_bundle, tmp_path, slow_checks):
    folder = shutil.copytree(tiny_bundle(), tmp_path / "bundle")
    draftline.load(folder, threads=1).close()
    assert slow_checks == []
    damage(folder / f"{role}.weights", kind)
    assert_refused(folder, role)


@pytest.mark.parametrize(
    ("made_for", "device"), [("cpu", "cuda"), ("cuda", "cuda"), ("tensorrt", "tensorrt")]
)
def test_damage_is_caught_before_a_gpu_is_touched(made_for, device, tiny_target, tmp_path):
    folder = export(tmp_path / "bundle", tiny_target, device=made_for)
    damage(folder / "target.weights", 5000)
    assert_refused(folder, "target", device=device)


@pytest.mark.parametrize(("name", "role"), [("fp32", "target"), ("int8", "draft"), ("mtp", "mtp")])
def test_a_released_bundle_is_checked_slowly_once_and_fully_each_time(
    name, role, tmp_path, slow_checks
):
    folder = shutil.copytree(RELEASED / name, tmp_path / "bundle")
    for _ in range(2):
        draftline.load(folder, threads=1).close()
    assert sorted(slow_checks) == sorted(path.name for path in folder.glob("*.weights"))
    damage(folder / f"{role}.weights", 5000)
    assert_refused(folder, role)


def test_a_released_bundle_that_arrives_damaged_is_never_trusted(tmp_path):
    folder = shutil.copytree(RELEASED / "fp32", tmp_path / "bundle")
    damage(folder / "target.weights", "half zeroed")
    for _ in range(2):
        assert_refused(folder, "target")


def test_a_damaged_or_unwritable_record_only_costs_time(records, slow_checks, caplog):
    draftline.load(RELEASED / "fp32", threads=1).close()
    (record,) = records.iterdir()
    sound = record.read_bytes()
    record.write_bytes(b"\xff" * 32)
    draftline.load(RELEASED / "fp32", threads=1).close()
    assert record.read_bytes() == sound and not caplog.text

    shutil.rmtree(records)
    records.touch()
    draftline.load(RELEASED / "fp32", threads=1).close()
    assert len(slow_checks) == 3 and "the slow way" in caplog.text


@pytest.mark.parametrize("threads", [1, 3])
def test_each_piece_of_a_large_file_counts_in_its_place(threads, tmp_path, slow_checks):
    path, size = tmp_path / "weights", 1 << 23
    pieces = [b"a" * size, b"b" * size, b"c"]
    path.write_bytes(b"".join(pieces))
    expected = describe_file(path)
    assert is_intact(path, expected, threads) and slow_checks == []
    for changed in ([pieces[1], pieces[0], pieces[2]], [*pieces[:2], b"d"]):
        path.write_bytes(b"".join(changed))
        assert not is_intact(path, expected, threads)
