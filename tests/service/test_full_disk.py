"""The service on a file system that is really full, with SQLite and its WAL on it."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from tests.service.conftest import Service
from tests.service.samples import TABLE
from tests.support.cluster import TINY_JOB
from trainport import Client, TrainportError

MIB = 2**20


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", folder]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("A tmpfs cannot be mounted here.")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(MIB))
    assert shutil.disk_usage(disk).free == 0


def test_deleting_works_on_a_full_disk_also_after_a_restart(disk, tmp_path, refused):
    settings = {"data_dir": disk, "database_url": f"sqlite:///{disk}/service.db"}
    with Service(tmp_path, env={"SQLITE_TMPDIR": str(disk)}, **settings) as service:
        worker, ended = service.fake(), []
        for reports_of_logs in (40, 0, 0, 0):
            ended.append(service.submit(TINY_JOB))
            assignment = worker.take()
            for _ in range(reports_of_logs):
                worker.report(assignment, {"type": "log", "rank": 0, "text": "x" * 60_000 + "\n"})
            worker.exit(assignment)
        worker.call_sync(leaving=True, running=[])
        dataset = service.dataset(TABLE)
        queued = service.submit({"dataset": {"id": dataset, "target": "label"}})
        small, large = (
            service.upload(bytes(size), to="/v1/files").json()["id"] for size in (1, 8 * MIB)
        )

        def on_a_full_disk(method, path, **options):
            fill(disk)
            # The WAL is reused without growing, so it takes a few writes to use that up too.
            spec = TINY_JOB | {"tags": [f"{number:0200}" for number in range(32)]}
            while (reply := service.http.post("/v1/jobs", json=spec)).is_success:
                pass
            refused(reply, 507, "disk_full")
            refused(service.http.get("/healthz"), 507, "disk_full")
            assert service.get("/healthz", live=True)["status"] == "ok"
            return service.call(method, path, **options)

        # The first few free next to nothing, so the reserve must outlast them.
        on_a_full_disk("DELETE", f"/v1/files/{small}")
        on_a_full_disk("POST", f"/v1/jobs/{queued}/cancel")
        on_a_full_disk("DELETE", f"/v1/datasets/{dataset}")
        on_a_full_disk("DELETE", f"/v1/jobs/{ended[0]}")

        assert service.service.stop() == 0
        assert "Traceback" not in service.service.output()
        fill(disk)
        service.start_service()
        on_a_full_disk("DELETE", f"/v1/jobs/{ended[1]}")
        pruned = on_a_full_disk("POST", "/v1/prune", json={"older_than_seconds": 0})
        assert pruned.json()["jobs"] == 3

        fill(disk)
        with Client(service.url) as client:
            with pytest.raises(TrainportError, match="disk is full"):
                client.health()
            assert client.health(live=True).status == "ok"
            client.delete_file(large)
            assert client.health().status == "ok"
            assert client.submit(TINY_JOB).status == "queued"
        assert "Traceback" not in service.service.output()
