import errno
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from rankwise.ops import intrinsics, jit


def double(number):
    return 2 * number


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_cache_folder", lambda _sources: tmp_path)
    return tmp_path


def writes(cache):
    return {file: file.stat().st_mtime_ns for file in cache.glob("*/*")}


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbi", lambda content: b""),
        ("*.nbc", lambda content: content[:200] + bytes(1000) + content[1200:]),
        ("checksum", lambda content: b"\xff"),
    ],
)
def test_a_damaged_kernel_is_rebuilt_once(cache, pattern, damage):
    jit.compile_kernel(double)
    (file,) = cache.rglob(pattern)
    file.write_bytes(damaged := damage(file.read_bytes()))
    assert jit.compile_kernel(double)(21) == 42
    assert file.read_bytes() != damaged
    rebuilt = writes(cache)
    assert jit.compile_kernel(double)(21) == 42
    assert writes(cache) == rebuilt


def test_one_line_says_that_kernels_are_being_compiled(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "kernels").mkdir()
    monkeypatch.setattr(jit, "_cache_folder", lambda _sources: folder)
    jit.compile_kernel(double)
    jit.compile_kernel(double, uses=(jit,))
    assert capsys.readouterr().err.count("compiling kernels") == 1
    monkeypatch.setattr(jit, "_QUIET_SECONDS", -1)
    jit.compile_kernel(double)
    assert capsys.readouterr().err == ""


def test_a_full_disk_only_loses_the_cache(cache):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "no room")):
        assert jit.compile_kernel(double)(21) == 42
    assert not writes(cache)


def test_a_change_to_the_intrinsics_changes_the_cache_folder(tmp_path, monkeypatch):
    assert Path(intrinsics.__file__) in jit._SHARED_SOURCES
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jit, "_SHARED_SOURCES", [shared := tmp_path / "intrinsics.py"])
    folders = set()
    for source in ("old", "new", "old"):
        shared.write_text(source)
        folders.add(jit._cache_folder.__wrapped__(tmp_path / "kernels"))
    assert len(folders) == 2


def test_a_change_to_a_used_module_compiles_the_kernel_again(cache):
    used = ModuleType("used")
    used.__file__ = str(cache / "used.py")
    for source in ("old", "new", "old"):
        Path(used.__file__).write_text(source)
        jit.compile_kernel(double, uses=(used,))
    assert len(list(cache.glob("double-*"))) == 2
