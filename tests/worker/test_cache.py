import os

from trainport_worker.runtime.cache import Cache


def fill(cache, key, size):
    entry = cache.claim(key)
    cache.make_room(size)
    entry.partial.write_bytes(b"x" * size)
    entry.publish()
    return entry


def names(cache):
    return sorted(path.name for path in cache.folder.iterdir())


def test_one_process_fills_an_entry_while_the_others_wait(tmp_path):
    cache = Cache(folder=tmp_path, limit_bytes=100)
    first = cache.claim("a")
    assert not first.is_ready
    assert cache.claim("a") is None
    first.partial.write_bytes(b"whole")
    first.publish()
    second = cache.claim("a")
    assert (second.is_ready, second.path.read_bytes()) == (True, b"whole")
    first.close()
    second.close()


def test_what_was_used_longest_ago_goes_first_unless_it_is_in_use(tmp_path):
    cache = Cache(folder=tmp_path, limit_bytes=100)
    held = fill(cache, "held", 30)
    for key in ("used", "unused"):
        fill(cache, key, 30).close()
    for age, key in enumerate(("held", "used", "unused")):
        os.utime(tmp_path / key, (age, age))
    cache.claim("used").close()
    fill(cache, "new", 30).close()
    assert names(cache) == ["held", "new", "used"]
    held.close()


def test_an_abandoned_entry_is_swept_and_one_being_filled_is_not(tmp_path):
    cache = Cache(folder=tmp_path, limit_bytes=100)
    (tmp_path / "abandoned.partial").write_bytes(b"half")
    filling = cache.claim("filling")
    cache.make_room()
    assert names(cache) == ["filling.partial"]
    filling.close()
    assert names(cache) == []
