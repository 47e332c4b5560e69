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

from tests.support.cluster import Cluster, wait_until
from tests.support.uploads import houses, predict, upload
from trainport import __version__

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
    """A dataset, a finished job, and its twin paused on the way."""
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
    paths = [f"/v1/datasets/{dataset_id}"]
    for job_id in (finished["id"], paused_id):
        paths += [f"/v1/jobs/{job_id}{part}" for part in ("", "/metrics", "/artifacts")]
    return {
        "key": cluster.admin_key,
        "finished": finished["id"],
        "paused": paused_id,
        "predictions": [row["prediction"] for row in predict(cluster, finished, ROWS)],
        "replies": {path: cluster.call("GET", path).json() for path in paths},
    }


def _anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main():
    folder = RELEASES / __version__
    if folder.exists():
        sys.exit(f"{folder} is there already. Raise the version in trainport/version.py first.")
    with tempfile.TemporaryDirectory() as scratch:
        with Cluster(scratch, keys=True) as cluster:
            cluster.add_worker()
            expected, document = fill(cluster), public_document(cluster)
        folder.mkdir(parents=True)
        with tarfile.open(folder / "data.tar.xz", "w:xz") as archive:
            archive.add(cluster.data_dir, cluster.data_dir.name, filter=_anonymous)
    for name, content in (("expected", expected), ("openapi", document)):
        (folder / f"{name}.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")
    print(folder)


if __name__ == "__main__":
    main()
