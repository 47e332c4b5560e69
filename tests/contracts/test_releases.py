"""What a release has named or stored stays valid."""

import json
import shutil
import tarfile
from contextlib import contextmanager

import pytest

from tests.contracts.breaks import breaks
from tests.contracts.names import commands, flags_of, public_names
from tests.contracts.record import (
    CHATS,
    ENDPOINT,
    RELEASES,
    ROWS,
    predictions,
    public_document,
    sha256,
    weight_sums,
)
from tests.scripts import jobs as scripts
from tests.support.cluster import Cluster, on
from trainport.settings import ServiceSettings
from trainport_service.upkeep.restore import restore

every_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda p: p.name)


def read(release, name):
    return json.loads((release / name).read_text())


def assert_holds(new, old, place):
    """A reply may have gained fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert new == old, place


@every_release
def test_a_program_written_against_a_release_still_works(release, cluster):
    assert list(breaks(read(release, "openapi.json"), public_document(cluster))) == []


@every_release
def test_a_releases_commands_flags_variables_and_client_are_still_there(release):
    assert set(read(release, "names.json")) - set(public_names()) == set()


@contextmanager
def opened(release, folder, *, from_backup=False):
    """A service on what the release stored, once it has given the release's own replies."""
    expected = read(release, "expected.json")
    with tarfile.open(release / "data.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    if from_backup:
        shutil.rmtree(folder / "service")
        restore(ServiceSettings(data_dir=folder / "service"), folder / "backup")
    with Cluster(folder, keys=True, allow_code=True) as cluster:
        cluster.http.headers["Authorization"] = f"Bearer {expected['key']}"
        for path, reply in expected["replies"].items():
            assert_holds(cluster.call("GET", path).json(), reply, path)
        yield cluster, expected


@every_release
def test_a_releases_backup_is_restored_with_its_files(release, tmp_path):
    with opened(release, tmp_path, from_backup=True) as (cluster, expected):
        finished = expected["finished"]
        for artifact in expected["replies"][f"/v1/jobs/{finished}/artifacts"]["data"]:
            assert sha256(cluster.artifact(finished, artifact["name"])) == artifact["sha256"]


def assert_resumes(cluster, job_id, changes, *, twin):
    stored = cluster.job(job_id)["checkpoint"]["step"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json=changes)
    job = cluster.wait(job_id)
    assert job["status"] == "succeeded", job["error"]
    assert f"from step {stored}\n" in cluster.logs(job_id)
    # Another CPU or another torch rounds differently.
    assert weight_sums(cluster, job_id) == pytest.approx(weight_sums(cluster, twin), rel=1e-3)


@every_release
def test_a_releases_data_folder_opens_and_its_paused_jobs_resume(release, tmp_path):
    with opened(release, tmp_path) as (cluster, expected):
        finished, paused = expected["finished"], expected["paused"]
        cluster.add_worker(allow_code=True)
        answers = predictions(cluster, f"/v1/jobs/{finished}", ROWS)
        assert answers == pytest.approx(expected["predictions"], rel=1e-4)

        if release.name == "0.1.0":
            for job_id, cause in ((finished, "from a release"), (expected["script"], "a script")):
                assert cause in cluster.http.get(f"/v1/jobs/{job_id}/report").json()["detail"]
        own_rows = {"dataset": cluster.job(finished)["spec"]["dataset"]["id"]}
        scored = cluster.call("POST", f"/v1/jobs/{finished}/evaluate", json=own_rows).json()
        assert scored["residuals"]["r2"] > 0.9

        assert_resumes(cluster, paused, on("ddp", 2), twin=finished)

        assert scripts.order(cluster, "resume", expected["script"])["status"] == "succeeded"
        assert "starting at 2" in cluster.logs(expected["script"])
        cluster.run({"dataset": expected["images"], "epochs": 1})
        if release.name == "0.1.0":
            return

        assert predictions(cluster, ENDPOINT, CHATS, max_tokens=8) == expected["answers"]
        assert cluster.call("POST", f"{ENDPOINT}/rollback").json()["job_id"] == finished
        assert predictions(cluster, ENDPOINT, ROWS) == answers
        assert cluster.job(expected["sharded"])["placement"]["sharded"]
        assert_resumes(cluster, expected["sharded"], on("fsdp", 3), twin=finished)
        assert_resumes(cluster, expected["paused_adapter"], {}, twin=expected["adapter"])


def field(schemas, model, name):
    return schemas[model]["properties"][name]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda paths, _: paths.pop("/v1/models"), "GET /v1/models is gone"),
        (lambda paths, _: paths["/v1/jobs"]["get"]["parameters"].pop(), "GET /v1/jobs parameters."),
        (lambda _, s: s["Job"]["properties"].pop("best"), "201.best is gone"),
        (lambda _, s: s["Job"]["required"].remove("id"), "201.id is no longer required"),
        (lambda _, s: field(s, "Job", "id").update(type=["string", "null"]), "another type"),
        (lambda _, s: s["JobSpec"]["required"].append("seed"), "body.seed is now required"),
        (lambda _, s: field(s, "JobSpec", "precision")["enum"].pop(), "lost a value"),
        (lambda _, s: field(s, "JobSpec", "max_attempts").update(maximum=9), "stricter maximum"),
        (lambda _, s: field(s, "JobSpec", "shuffle").update(default=False), "another default"),
        (lambda _, s: field(s, "JobSpec", "seed")["anyOf"].pop(), "body.seed lost a type"),
        (lambda _, s: s["Job"]["properties"].update(more={"type": "string"}), None),
        (lambda _, s: field(s, "JobSpec", "max_attempts").pop("maximum"), None),
    ],
)
def test_a_break_is_noticed_and_an_addition_is_not(change, finding):
    old, new = (read(RELEASES / "0.1.0", "openapi.json") for _ in range(2))
    change(new["paths"], new["components"]["schemas"])
    found = list(breaks(old, new))
    assert any(finding in line for line in found) if finding else found == []


def test_every_flag_is_also_a_variable():
    flags = [each for _, command in commands()[1:] for each in flags_of(command)]
    assert len(flags) > 100
    assert [each.opts for each in flags if not str(each.envvar).startswith("TRAINPORT_")] == []
