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
from tests.support.cluster import TINY_JOB, Cluster, on, wait_until
from tests.support.hub import repository
from tests.support.language import as_lines, orders, write_language_model
from tests.support.uploads import coloured_images, houses, upload, zipped
from trainport import __version__
from trainport.settings import ServiceSettings
from trainport_service.upkeep.backup import back_up

RELEASES = Path(__file__).parent / "releases"
ROWS = [{"area": 50, "town": "Aue"}, {"area": 180, "town": "Bonn"}]
ENDPOINT = "/v1/endpoints/released"
CHATS = [{"messages": row["messages"][:-1]} for row in orders(2)]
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


def predictions(cluster, path, inputs, **options):
    reply = cluster.call("POST", f"{path}/predict", json={"inputs": inputs, **options})
    return [row["prediction"] for row in reply.json()["data"]]


def fill(cluster):
    """Finished jobs, their twins paused on the way, and one of each other thing that is stored."""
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
    finished, paused_id = cluster.run(spec), _paused(cluster, spec)
    # Late, since its steps are slow, and each run of the tests takes those that remain.
    sharded_id = _paused(cluster, spec | on("fsdp", 2), after_epoch=15)
    tuning = _tuning(cluster)
    adapter, paused_adapter_id = cluster.run(tuning), _paused(cluster, tuning)
    images_id = upload(cluster, zipped(coloured_images(4)))
    script_id = cluster.submit(scripts.script(scripts.RESUMING, args=[4]))
    scripts.until_logged(cluster, script_id, "saved 2")
    assert scripts.order(cluster, "pause", script_id)["checkpoint"]
    paths = [f"/v1/datasets/{each}" for each in (dataset_id, images_id, tuning["dataset"])]
    paths += _groups(cluster)
    trained = [finished["id"], paused_id, sharded_id, adapter["id"], paused_adapter_id]
    parts = ("", "/metrics", "/steps", "/events", "/artifacts")
    paths += [f"/v1/jobs/{job_id}{part}" for job_id in (*trained, script_id) for part in parts]
    paths += [f"/v1/jobs/{job_id}/report" for job_id in trained]
    endpoint = _endpoint(cluster, [finished["id"], adapter["id"]])
    return {
        "key": cluster.admin_key,
        "finished": finished["id"],
        "paused": paused_id,
        "script": script_id,
        "images": images_id,
        "sharded": sharded_id,
        "adapter": adapter["id"],
        "paused_adapter": paused_adapter_id,
        "predictions": predictions(cluster, f"/v1/jobs/{finished['id']}", ROWS),
        "answers": predictions(cluster, ENDPOINT, CHATS, max_tokens=8),
        "replies": {path: cluster.call("GET", path).json() for path in paths}
        | {ENDPOINT: endpoint},
    }


def _paused(cluster, spec, after_epoch=1):
    job_id = cluster.submit(spec)
    wait_until(lambda: len(cluster.job(job_id)["losses"]) >= after_epoch, "its epochs", 600)
    assert scripts.order(cluster, "pause", job_id)["status"] == "paused"
    return job_id


def _tuning(cluster):
    """The spec of an adapter. The record keeps its base, as no later torch need draw the same."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    write_language_model(repository(cluster, "base"), tie_word_embeddings=True, **sizes)
    return {
        "dataset": upload(cluster, as_lines(orders(40))),
        "model": {"name": "huggingface", "repo": "tests/base", "lora": {"rank": 4}},
        "optimizer": {"lr": 0.01},
        "epochs": 8,
        "precision": "fp32",
        "seed": 1,
        "deterministic": True,
    }


def _endpoint(cluster, job_ids):
    """With a version for each job. Gives what does not depend on the workers that are online."""
    for job_id in job_ids:
        reply = cluster.call("PUT", ENDPOINT, json={"job": job_id}).json()
    return {key: reply[key] for key in ("name", "owner", "version", "job_id", "versions")}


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
            hub = cluster.add_worker(allow_code=True).env["HF_HUB_CACHE"]
            expected, document = fill(cluster), public_document(cluster)
        backup = Path(scratch) / "backup"
        back_up(ServiceSettings(data_dir=cluster.data_dir), backup)
        (cluster.data_dir / "service.db.reserve").unlink()  # Large, and made anew at a start.
        folder.mkdir(parents=True)
        with tarfile.open(folder / "data.tar.xz", "w:xz") as archive:
            for stored in (cluster.data_dir, backup, hub):
                archive.add(stored, stored.relative_to(scratch), filter=_anonymous)
    for name, content in {
        "expected": expected,
        "openapi": document,
        "names": public_names(),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content, separators=(",", ":")) + "\n")
    print(folder)


if __name__ == "__main__":
    main()
