"""Records what this version answers and stores, for every later one to be tested against.

Run `python -m tests.contracts.record` once for each release, and commit the folder that it names.
"""

import hashlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.numpy import load

from tests.contracts.names import public_names
from tests.scripts import jobs as scripts
from tests.support.cluster import TINY_JOB, Cluster, wait_until
from tests.support.uploads import coloured_images, houses, predict, upload, zipped
from trainport import __version__
from trainport.settings import ServiceSettings
from trainport_service.upkeep.backup import back_up

RELEASES = Path(__file__).parent / "releases"
ROWS = [{"area": 50, "town": "Aue"}, {"area": 180, "town": "Bonn"}]
PROSE = ("description", "title", "summary", "examples")


def public_document(cluster):
    """Without the workers' routes, which may change, and without prose."""
    document = cluster.call("GET", "/openapi.json").json()
    paths = {
        path: methods
        for path, methods in document["paths"].items()
        if all(operation["tags"] != ["Worker protocol"] for operation in methods.values())
    }
    return _without_prose({"paths": paths, "components": document["components"]})


def _without_prose(part, *, has_fields=False):
    if isinstance(part, list):
        return [_without_prose(item) for item in part]
    if not isinstance(part, dict):
        return part
    return {
        key: _without_prose(value, has_fields=key == "properties" and not has_fields)
        for key, value in part.items()
        if has_fields or key not in PROSE
    }


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def weight_sums(cluster, job_id):
    weights = load(cluster.artifact(job_id, "last.safetensors"))
    return {name: float(abs(values).sum()) for name, values in weights.items()}


def fill(cluster):
    """A finished job, its twin paused on the way, and one of each other thing that is stored."""
    dataset_id = upload(cluster, houses(200), name="houses")
    spec = {
        "dataset": {"id": dataset_id, "target": "price", "features": ["area", "town"]},
        "model": {"name": "mlp", "hidden": [8], "dropout": 0.1},
        "optimizer": {"name": "adam", "lr": 0.001},
        "epochs": 20,
        "batch_size": 8,
        "seed": 1,
        "deterministic": True,
    }
    finished = cluster.run(spec)
    paused_id = cluster.submit(spec)
    wait_until(lambda: cluster.job(paused_id)["losses"], "the first epoch")
    cluster.call("POST", f"/v1/jobs/{paused_id}/pause")
    assert cluster.wait(paused_id)["status"] == "paused"
    images_id = upload(cluster, zipped(coloured_images(4)))
    script_id = cluster.submit(scripts.script(scripts.RESUMING, args=[4]))
    scripts.until_logged(cluster, script_id, "saved 2")
    assert scripts.order(cluster, "pause", script_id)["checkpoint"]
    paths = [f"/v1/datasets/{dataset_id}", f"/v1/datasets/{images_id}", *_groups(cluster)]
    for job_id in (finished["id"], paused_id, script_id):
        paths += [f"/v1/jobs/{job_id}{part}" for part in ("", "/metrics", "/events", "/artifacts")]
    return {
        "key": cluster.admin_key,
        "finished": finished["id"],
        "paused": paused_id,
        "script": script_id,
        "images": images_id,
        "predictions": [row["prediction"] for row in predict(cluster, finished, ROWS)],
        "replies": {path: cluster.call("GET", path).json() for path in paths},
    }


def _groups(cluster):
    requests = {
        "/v1/comparisons": {"variants": ["single", "ddp"]},
        "/v1/sweeps": {"parameters": {"optimizer.lr": [0.01, 0.1]}, "halving": True},
    }
    for route, request in requests.items():
        path = cluster.call("POST", route, json={"job": TINY_JOB} | request).headers["Location"]
        assert cluster.call("GET", path, params={"wait": 60}).json()["status"] == "succeeded"
        yield path


def _anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main():
    folder = RELEASES / __version__
    if folder.exists():
        sys.exit(f"{folder} is there already. Raise the version in trainport/version.py first.")
    with tempfile.TemporaryDirectory() as scratch:
        with Cluster(scratch, keys=True, allow_code=True) as cluster:
            cluster.add_worker(allow_code=True)
            expected, document = fill(cluster), public_document(cluster)
        backup = Path(scratch) / "backup"
        back_up(ServiceSettings(data_dir=cluster.data_dir), backup)
        folder.mkdir(parents=True)
        with tarfile.open(folder / "data.tar.xz", "w:xz") as archive:
            for stored in (cluster.data_dir, backup):
                archive.add(stored, stored.name, filter=_anonymous)
    for name, content in {
        "expected": expected,
        "openapi": document,
        "names": public_names(),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")
    print(folder)


if __name__ == "__main__":
    main()
