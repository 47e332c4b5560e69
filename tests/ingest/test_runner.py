import asyncio
import errno
import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import wait_until
from trainport.refusal import Refusal
from trainport_service.ingest import IngestRequest, run_ingest
from trainport_service.ingest.__main__ import _read

SERVICE = """
import asyncio, sys
from trainport_service.ingest import IngestRequest, run_ingest
asyncio.run(run_ingest(IngestRequest.model_validate_json(sys.argv[1])))
print(sorted({"numpy", "PIL", "pyarrow"} & set(sys.modules)))
"""
TABLE = "a,b\n1,x\n2,y\n"
LONG_TABLE = '{"a": 1}\n' * 3_000_000


def request_for(folder, content, **fields):
    (folder / "upload").write_text(content)
    return IngestRequest(source=folder / "upload", filename="a", output=folder / "out", **fields)


def busy_reader(parent):
    """The reading process, once it has lowered its priority."""
    readers = [
        child for child in parent.children() if "trainport_service.ingest" in child.cmdline()
    ]
    return next((reader for reader in readers if reader.nice() > parent.nice()), None)


def test_a_child_reads_the_file_and_the_service_loads_no_reader(tmp_path):
    request = request_for(tmp_path, TABLE)
    command = [sys.executable, "-c", SERVICE, request.model_dump_json()]
    assert subprocess.check_output(command, text=True) == "[]\n"
    assert [path.name for path in request.output.iterdir()] == ["data.parquet"]


@pytest.mark.parametrize(
    ("content", "fields", "cause"),
    [
        ("a,b\n", {}, "no rows"),
        (TABLE, {"seconds": 0.01}, "0.01 seconds"),
        ("a,b\n" + "1,x\n" * 2_000_000, {"memory_bytes": 2**20}, "memory"),
    ],
    ids=["data", "time", "memory"],
)
def test_a_refusal_reaches_the_caller_and_leaves_nothing(tmp_path, content, fields, cause):
    request = request_for(tmp_path, content, **fields)
    with pytest.raises(Refusal, match=cause):
        asyncio.run(run_ingest(request))
    assert not list(request.output.iterdir())


def test_a_wide_table_fits_in_little_memory(tmp_path):
    header = ",".join(f"pixel{column}" for column in range(784))
    content = "\n".join([header, *[",".join(["255"] * 784)] * 600])
    manifest = asyncio.run(run_ingest(request_for(tmp_path, content, memory_bytes=2**29)))
    assert (manifest.rows, len(manifest.columns)) == (600, 784)


def test_a_full_disk_is_not_blamed_on_the_file(tmp_path):
    (tmp_path / "cells.arrows").symlink_to("/dev/full")
    assert _read(request_for(tmp_path, TABLE), tmp_path).disk_errno == errno.ENOSPC


def test_cancelling_ends_the_child_and_leaves_nothing(tmp_path):
    request = request_for(tmp_path, LONG_TABLE)

    async def cancel_midway():
        task = asyncio.create_task(run_ingest(request))
        reader = await asyncio.to_thread(wait_until, lambda: busy_reader(psutil.Process()), "it")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return reader

    assert not asyncio.run(cancel_midway()).is_running()
    assert not list(request.output.iterdir())


def test_the_child_dies_with_a_killed_service(tmp_path):
    request = request_for(tmp_path, LONG_TABLE)
    with psutil.Popen([sys.executable, "-c", SERVICE, request.model_dump_json()]) as service:
        reader = wait_until(lambda: busy_reader(service), "the reader")
        service.kill()

    def has_ended():
        try:
            return reader.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the reader to end")
    assert not (request.output / "data.parquet").exists()
