import multiprocessing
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


def test_a_folder_counts_by_its_files_and_goes_once_its_user_has(tmp_path):
    cache = Cache(folder=tmp_path, limit_bytes=100)

    def use():
        folder = cache.obtain_folder("env", write)
        cache.make_room(100)
        assert (folder / "package").stat().st_size == 80

    def write(folder):
        folder.mkdir()
        (folder / "package").write_bytes(b"x" * 80)

    for _ in range(2):  # The second finds it filled, or `mkdir` would fail.
        user = multiprocessing.get_context("fork").Process(target=use)
        user.start()
        user.join()
        assert user.exitcode == 0
    fill(cache, "small", 20).close()
    assert names(cache) == ["env.d", "env.folder", "small"]
    fill(cache, "large", 30).close()
    assert names(cache) == ["large", "small"]


def test_a_folder_that_was_never_finished_is_swept(tmp_path):
    (tmp_path / "env.d").mkdir()
    (tmp_path / "env.folder.partial").touch()
    cache = Cache(folder=tmp_path, limit_bytes=100)
    cache.make_room()
    assert names(cache) == []
