import errno
from unittest import mock

import pytest

from rankwise.ops import jit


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


def test_a_full_disk_only_loses_the_cache(cache):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "no room")):
        assert jit.compile_kernel(double)(21) == 42
    assert not writes(cache)
