"""A script's many files, through the worker's own client, on disk and in a bucket."""

import asyncio

import pytest

from tests.storage.rig import API_KEY, LARGE, sha256
from trainport.protocol import ProjectFile
from trainport.script_files import FileSet, pack
from trainport_worker.agent.client import ServiceClient
from trainport_worker.agent.script_files import ScriptFiles
from trainport_worker.runtime.errors import JobFailure


def as_worker(rig, method, *arguments):
    async def call():
        client = ServiceClient(rig.service_proxy.url, API_KEY)
        try:
            await getattr(ScriptFiles(client, rig.assignment.id, None), method)(*arguments)
        finally:
            await client.close()

    asyncio.run(call())


def store(rig, folder, contents):
    """Returns the files, and the hashes of those that the service asked for."""
    files = [ProjectFile(name=n, sha256=sha256(c), size_bytes=len(c)) for n, c in contents.items()]
    by_hash, asked = {sha256(content): content for content in contents.values()}, []

    def source_of(key):
        asked.append(key)
        (folder / key).write_bytes(by_hash[key])
        return folder / key

    as_worker(rig, "store", FileSet(project=files), source_of)
    return files, asked


def test_a_version_sends_only_what_is_new_and_comes_back_whole(rig, tmp_path):
    rig.begin()
    first = {f"a/{n}": b"%d" % n for n in range(30)} | {"large": LARGE, "copy": LARGE, "empty": b""}
    assert len(store(rig, tmp_path, first)[1]) == 32
    assert store(rig, tmp_path, first)[1] == []

    second = {"moved": LARGE, "a/1": b"other", "a/2": b"2", "empty": b""}
    files, asked = store(rig, tmp_path, second)
    assert asked == [sha256(b"other")]
    listed = rig.service.get(f"/v1/jobs/{rig.job_id}/artifacts")["data"]
    assert [each["name"] for each in listed] == sorted(second)
    as_worker(rig, "fetch", files, tmp_path / "back")
    assert {f.name: (tmp_path / "back" / f.sha256).read_bytes() for f in files} == second


def test_nothing_of_a_version_shows_until_all_of_it_has_arrived(rig, tmp_path):
    rig.begin()
    store(rig, tmp_path, {"state": b"old"})
    for _ in range(2):
        rig.service.call("PUT", f"{rig.url}/files/pack", content=pack([b"new", b"cut short"])[:-1])
    wanted = {"outputs": {"state": sha256(b"new"), "more": sha256(b"cut short")}}
    missing = rig.service.call("PUT", f"{rig.url}/files", json=wanted).json()
    assert missing == {"sha256": [sha256(b"cut short")]}
    assert rig.service.artifact(rig.job_id, "state") == b"old"
    outside = rig.service.http.put(f"{rig.url}/files", json={"outputs": {"../a": sha256(b"old")}})
    assert outside.status_code == 422


def test_a_damaged_file_is_named(rig, tmp_path):
    rig.begin()
    files, _ = store(rig, tmp_path, {"state": b"whole"})
    rig.overwrite_only_file(b"wh0le")
    with pytest.raises(JobFailure, match="such as 'state', are damaged"):
        as_worker(rig, "fetch", files, tmp_path / "back")
