"""A service whose files are in a bucket: jobs, starts, moves and backups."""

import io
import os
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

from tests.cli.commands import run
from tests.service.bench import Bench
from tests.service.conftest import Service
from tests.support.cluster import titles_and_environments, wait_until
from tests.support.fake_worker import exited, offer
from tests.support.seaweed import SECRET
from trainport.settings import ServiceSettings
from trainport_service.cluster import reports
from trainport_service.database.opening import open_database
from trainport_service.errors import CannotStart
from trainport_service.runtime import Runtime
from trainport_service.storage import Upload
from trainport_service.storage.bucket import Bucket, new_client
from trainport_service.upkeep import backup_hold
from trainport_service.upkeep.backup import back_up
from trainport_service.upkeep.move import move
from trainport_service.upkeep.places import Folder
from trainport_service.upkeep.restore import restore

FILES = {f"{n:032x}": bytes([n]) * 100 for n in range(6)}
TABLE = "x,y\n" + "".join(f"{n % 7},{n % 7 / 3}\n" for n in range(200))


@pytest.fixture
def s3(seaweed, monkeypatch):
    for name, value in seaweed.env().items():
        monkeypatch.setenv(name, value)
    return seaweed


@pytest.fixture
def folder(tmp_path):
    """A stopped service's data folder, with `FILES` as a job's artifacts."""
    with Bench(tmp_path / "service", database_url=None) as bench:
        bench.submit()
        (assignment,) = bench.sync(offer(boot=1)).run
        for name, content in FILES.items():
            bench.store.storage.path(name).write_bytes(content)
            bench.store.write(reports.take_artifact, assignment.id, Upload(name, "0", 100), name)
        bench.report(assignment, exited("succeeded"))
    return tmp_path / "service"


def at(folder, storage="local"):
    return ServiceSettings(data_dir=folder, database_url=None, storage=storage)


def moved(settings):
    return move(settings, lambda *_: None).files


def start(settings):
    """What a service would find."""
    with open_database(settings) as database:
        storage = Runtime(database, settings).store.storage
    found = {}
    for name in FILES:
        with storage.open(name) as file:
            found[name] = file.read()
    return found


def test_a_real_worker_trains_resumes_and_predicts_with_all_files_in_the_bucket(in_bucket):
    rig, service = in_bucket, in_bucket.service
    service.add_worker()
    spec = {
        "model": "linear",
        "dataset": {"id": service.dataset(TABLE), "target": "y"},
        "epochs": 2,
    }
    job = service.run(spec)
    service.order("resume", job["id"], epochs=3)
    assert service.wait(job["id"])["warnings"] == job["warnings"]
    epochs = [e["data"]["epoch"] for e in service.events(job["id"]) if e["type"] == "epoch"]
    assert epochs == [1, 2, 3]
    predicted = service.call("POST", f"/v1/jobs/{job['id']}/predict", json={"inputs": [{"x": 1}]})
    assert len(predicted.json()["data"]) == 1
    service.run({"init_from": job["id"], "dataset": spec["dataset"], "epochs": 1})
    assert service.files() == []
    assert SECRET.encode() not in titles_and_environments(service.service.process.pid)
    before = len(rig.stored())
    service.call("POST", "/v1/prune", json={"older_than_seconds": 0})
    wait_until(lambda: len(rig.stored()) < before - 4, "the pruning")


def test_a_file_in_the_bucket_is_still_checked_at_submit(in_bucket):
    service, archive = in_bucket.service, io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("data.pkl", bytes(200_000))
    whole = save({"weight": np.zeros(100_000)})
    for content, status in [(whole, 201), (whole[:-1], 422), (archive.getvalue(), 422)]:
        model = {
            "name": "resnet18",
            "weights": service.upload(content, to="/v1/files").json()["id"],
        }
        reply = service.http.post("/v1/jobs", json={"model": model, "dataset": "cifar10"})
        assert reply.status_code == status, reply.text


def test_nothing_leaves_the_bucket_while_a_backup_runs(in_bucket):
    rig = in_bucket
    rig.begin()
    rig.worker.put_artifact(rig.assignment, "a", b"old")
    key = "0" * 32
    with backup_hold.hold(rig.service.data_dir):
        rig.worker.put_artifact(rig.assignment, "a", b"new")
        rig.worker.http.put(f"{rig.url}/uploads/{key}", json={"size_bytes": 1})
        rig.worker.exit(rig.assignment)
        # The transfer's end takes a turn of the same clock as the deletions.
        piece = f"{rig.url}/uploads/{key}/0"
        wait_until(lambda: rig.worker.http.put(piece).status_code == 410, "a second to pass")
        assert len(rig.seaweed.files(rig.place)) == 2
    wait_until(lambda: len(rig.stored()) == 1, "the deletion")


@pytest.mark.parametrize(
    ("bucket", "variables", "cause"),
    [
        ("trainport", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("trainport", {"AWS_ACCESS_KEY_ID": "nobody"}, "InvalidAccessKeyId"),
        ("misspelt", {}, "NoSuchBucket"),
    ],
)
def test_a_wrong_bucket_or_key_is_named_at_the_start(
    s3, tmp_path, monkeypatch, bucket, variables, cause
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CannotStart, match=f"s3://{bucket}/x cannot be used: .*{cause}"):
        start(at(tmp_path, f"s3://{bucket}/x"))


@pytest.mark.parametrize(
    ("endpoint", "bucket", "start"),
    [
        (None, "lab", "https://lab.s3.eu-south-1.amazonaws.com/key?"),
        (None, "lab.data", "https://s3.eu-south-1.amazonaws.com/lab.data/key?"),
        ("https://s3.lab.example", "lab", "https://s3.lab.example/lab/key?"),
    ],
)
def test_a_signed_url_names_the_buckets_own_host(monkeypatch, endpoint, bucket, start):
    """Signing sends nothing."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "REGION": "eu-south-1"}
    settings |= {"CONFIG_FILE": os.devnull, "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | ({"ENDPOINT_URL": endpoint} if endpoint else {})).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    url = new_client().generate_presigned_url("get_object", {"Bucket": bucket, "Key": "key"})
    assert url.startswith(start)


def test_a_place_other_than_the_databases_is_refused_and_a_move_goes_there_and_back(s3, folder):
    place, other = s3.new_place(), s3.new_place()
    with pytest.raises(CannotStart, match="in its data folder"):
        start(at(folder, place))
    assert moved(at(folder, place)) == len(FILES)
    assert list(folder.glob("files/*/*")) == []
    for wrong in ("local", other):
        with pytest.raises(CannotStart, match=f"files are in {place}. Give that as --storage"):
            start(at(folder, wrong))
    assert start(at(folder, place)) == FILES
    assert moved(at(folder, other)) == moved(at(folder)) == len(FILES)
    assert start(at(folder)) == FILES
    assert s3.files(place) == s3.files(other) == {}


@pytest.mark.parametrize("step", [(Bucket, "put", 4), (Folder, "clear", 0)])
def test_a_move_that_is_cut_off_loses_nothing_and_goes_on(s3, folder, monkeypatch, step):
    kind, method, allowed = step
    place, calls, real = s3.new_place(), [], getattr(kind, method)

    def limited(*arguments):
        calls.append(arguments)
        if len(calls) > allowed:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(kind, method, limited)
    with pytest.raises(KeyboardInterrupt):
        moved(at(folder, place))
    if method == "put":
        assert start(at(folder)) == FILES
    left = len(FILES) - len(s3.files(place)) if method == "put" else 1
    calls.clear()
    allowed = left
    assert moved(at(folder, place)) == len(FILES)
    assert list(folder.glob("files/*/*")) == []
    assert start(at(folder, place)) == FILES


def test_a_backup_of_a_bucket_restores_to_disk_or_to_an_unused_prefix(s3, folder, tmp_path):
    place, other = s3.new_place(), s3.new_place()
    shutil.copytree(folder, tmp_path / "twin")
    moved(at(folder, place))
    assert back_up(at(folder), tmp_path / "backup").files.keys() == FILES.keys()
    with pytest.raises(CannotStart, match="another copy of this database"):
        restore(at(tmp_path / "copy", place), tmp_path / "backup")
    with pytest.raises(CannotStart, match="another copy of this database"):
        moved(at(tmp_path / "twin", place))
    for settings in (at(tmp_path / "copy", other), at(tmp_path / "on-disk")):
        restore(settings, tmp_path / "backup")
        assert start(settings) == FILES
    assert start(at(folder, place)) == FILES


def test_the_command_moves_a_folder_that_a_service_then_serves(s3, folder, tmp_path):
    place = s3.new_place()
    done = run("move-storage", place, "--data-dir", str(folder))
    assert f"All files (6) are in {place}" in done.stdout
    with Service(tmp_path, storage=place) as service:
        (job,) = service.get("/v1/jobs")["data"]
        assert {name: service.artifact(job["id"], name) for name in FILES} == FILES
