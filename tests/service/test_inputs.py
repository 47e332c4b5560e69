"""What a job reads besides uploads: paths under the data root, weights and another job's model."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save

from tests.service.samples import ARRAY_METADATA, TABLE, write_photos
from tests.support.cluster import TINY_JOB


def register(service, path):
    return service.http.post("/v1/datasets", json={"path": str(path)})


@pytest.fixture
def fault(refused):
    def only_error(reply):
        (error,) = refused(reply, 422, "invalid_request")["errors"]
        return f"{error['field']}: {error['message']}"

    return only_error


def test_no_path_leads_outside_the_data_root(service, fault, tmp_path):
    (tmp_path / "private.csv").write_bytes(TABLE)
    (service.root / "link").symlink_to(tmp_path)
    climbing = os.path.relpath(tmp_path / "private.csv", service.root)
    for path in ("link/private.csv", "link/absent", climbing, tmp_path / "private.csv"):
        assert "leads outside" in fault(register(service, path))
    (service.root / "loop").symlink_to("loop")
    os.mkfifo(service.root / "pipe")
    for path in ("absent", "loop", "pipe", "nul\0", "x" * 1000):
        assert fault(register(service, path)).startswith("path: ")


def test_a_folder_is_read_in_place_by_the_workers_that_see_it(service, meanwhile):
    dataset = register(service, write_photos(service.root / "pets" / "photos")).json()
    assert (dataset["path"], dataset["in_place"]) == ("pets/photos", True)
    assert (dataset["classes"], dataset["image_size"]) == (["cat", "dog"], [12, 10])
    assert len(service.files()) == 2  # The index and the listing, and no image.

    blind = service.fake("blind")
    held = meanwhile(blind.sync, wait_seconds=60)
    job_id = service.submit({"dataset": dataset["id"]})
    assert held.result(30).look_for == ["pets/photos"]
    assert not blind.sync(sees={"pets/photos": False}).run
    assert "'pets/photos'" in service.job(job_id)["status_reason"]
    other = service.submit(TINY_JOB)
    assert service.job(other)["status"] == "running"

    seeing = service.fake("seeing")
    (assignment,) = seeing.sync(sees={"pets/photos": True}).run
    assert (assignment.job_id, assignment.dataset.path) == (job_id, "pets/photos")
    assert list(assignment.dataset.files) == ["index.parquet", "listing.json"]
    assert seeing.sync().look_for == []


def test_a_file_by_path_is_converted_and_refused_once_it_has_changed(service, fault):
    table = service.root / "table.csv"
    table.write_bytes(TABLE)
    dataset = register(service, "table.csv").json()
    assert (dataset["name"], dataset["in_place"]) == ("table.csv", False)
    spec = {"dataset": {"id": dataset["id"], "target": "label", "validation": dataset["id"]}}
    service.submit(spec)
    worker = service.fake(online=False)
    assignment = worker.take()
    assert assignment.dataset.path is None
    assert worker.fetch(assignment.validation.files["data.parquet"])
    os.utime(table, (0, 0))
    assert "Register it again" in fault(service.http.post("/v1/jobs", json=spec))
    assert table.read_bytes() == TABLE


def test_weights_must_be_a_whole_safetensors_file_and_stay_while_in_use(service, fault, refused):
    def submit(file_id):
        model = {"name": "resnet18", "weights": file_id}
        return service.http.post("/v1/jobs", json={"dataset": "cifar10", "model": model})

    weights = save({"fc.bias": np.zeros(3, "float32")})
    for content in (b"PK\x03\x04 as torch.save writes", b"\x80\x02", weights[:-1]):
        assert "save_file" in fault(submit(service.dataset(content, to="/v1/files")))
    assert fault(submit(f"file_{'0' * 20}")).startswith("model.weights: There is no file")

    file_id = service.dataset(weights, to="/v1/files")
    job_id = submit(file_id).json()["id"]
    worker = service.fake(online=False)
    assignment = worker.take()
    assert (worker.fetch(assignment.weights), assignment.parent_metadata) == (weights, None)
    refused(service.http.delete(f"/v1/files/{file_id}"), 409, "in_use")
    worker.exit(assignment, "failed")
    service.call("DELETE", f"/v1/files/{file_id}")
    refused(service.http.post(f"/v1/jobs/{job_id}/resume"), 409, "input_deleted")


def test_a_job_starts_from_its_parent_as_it_was_at_submit(service, fault):
    worker = service.fake(devices=1)
    parent = service.trained(worker, ARRAY_METADATA)
    service.order("resume", parent, epochs=9)
    child = service.submit(TINY_JOB | {"init_from": parent})
    for given, words in ((child, "no trained model"), (f"job_{'0' * 20}", "no job")):
        error = fault(service.http.post("/v1/jobs", json=TINY_JOB | {"init_from": given}))
        assert error.startswith("init_from: ")
        assert words in error

    resumed = worker.take()
    worker.put_artifact(resumed, "model.safetensors", b"later weights")
    worker.exit(resumed)
    service.call("DELETE", f"/v1/jobs/{parent}")
    assignment = worker.take()
    assert assignment.spec.seed == resumed.spec.seed
    assert worker.fetch(assignment.weights) == b"weights"
    assert (
        json.loads(worker.fetch(assignment.parent_metadata))["inputs"] == ARRAY_METADATA["inputs"]
    )
    assert len(service.files()) == 2


def test_a_path_sent_as_text_and_an_upload_named_by_its_name_are_explained(service, fault):
    reply = service.http.post("/v1/datasets", files={"file": (None, "data/pets.csv")})
    assert "-F file=@PATH" in fault(reply)
    dataset_id = service.dataset(TABLE, name="pets")
    assert dataset_id in fault(service.http.post("/v1/jobs", json={"dataset": "pets"}))
