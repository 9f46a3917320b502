"""The cache of compiled models survives damage, other processes and a read-only home."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunecli.core.settings import Settings
from tunecli.models.cache import open_cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "cache"))
    return open_cache(Settings())


def test_a_damaged_entry_counts_as_missing(cache, tmp_path):
    (binary := tmp_path / "kernel.so").write_bytes(b"machine code")
    entry = cache.write("key", {"packed_bytes": 4096}, binary)
    assert cache.read("key") == entry
    for name, old, new in ("key.json", b"4096", b"409"), (entry["file"], b" code", b""):
        whole = (path := cache.folder / name).read_bytes()
        for damaged in whole.replace(old, new), b"", b"[]":
            path.write_bytes(damaged)
            assert cache.read("key") is None
        path.write_bytes(whole)


def test_of_several_who_want_an_entry_one_builds_it(cache):
    def built(_):
        with cache.locked("key"):
            return not cache.read("key") and bool(cache.write("key", {"done": True}))

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(built, range(32))) == 1


def test_only_long_unused_folders_of_ours_are_removed(cache):
    other, recent = cache.folder.parent / "photos", open_cache(Settings(threads=77))
    other.mkdir()
    for path in other, *cache.folder.iterdir():
        os.utime(path, (0, 0))
    open_cache(Settings(threads=78))
    assert other.exists() and recent.folder.exists() and not cache.folder.exists()


def test_a_folder_that_cannot_be_made_gives_way_to_a_temporary_one(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNECLI_CACHE", str(tmp_path / "file" / "cache"))
    cache = open_cache(Settings())
    assert cache.write("key", {"a": 1}) == cache.read("key") and "TUNECLI_CACHE" in caplog.text
