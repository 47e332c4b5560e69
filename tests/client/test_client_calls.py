import hashlib
import pickle
import subprocess
import sys
import uuid

import pytest

import trainport
from tests.support.cluster import ENDLESS_JOB, TINY_JOB
from trainport import Client, JobSpec, TrainportError

UNPLACEABLE_JOB = TINY_JOB | {"parallel": {"workers": ["absent"]}}


def test_the_package_exports_a_few_names_that_all_exist():
    names = [
        "Client",
        "JobSpec",
        "ScriptJobSpec",
        "ServiceUnreachable",
        "TrainportError",
        "__version__",
        "report",
    ]
    assert trainport.__all__ == names
    assert all(getattr(trainport, name) and name in dir(trainport) for name in names)
    assert not hasattr(trainport, "Cleint")
    assert trainport.client.__all__ == ["Client"]


def test_importing_the_package_loads_no_library():
    code = "import sys, trainport; print(*{'httpx', 'pydantic', 'rich'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_the_address_is_the_argument_else_the_variable_else_the_default(monkeypatch):
    def address(*given):
        with Client(*given) as client:
            return client.url

    monkeypatch.delenv("TRAINPORT_URL", raising=False)
    assert address() == "http://127.0.0.1:8000"
    monkeypatch.setenv("TRAINPORT_URL", "http://localhost:1/")
    assert address() == "http://localhost:1"
    assert address("http://me:secret@localhost:2/prefix/") == "http://localhost:2/prefix"


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://", "http://a:99999"])
def test_a_malformed_address_is_refused_with_the_right_form(url):
    with pytest.raises(TrainportError, match="http://HOST:PORT"):
        Client(url)


def test_a_dict_and_a_job_spec_are_the_same_request(client):
    spec = TINY_JOB | {"seed": 1, "stall_seconds": None}
    checked = client.dry_run(spec)
    assert checked == client.dry_run(JobSpec.model_validate(spec))
    assert (checked.spec["loss"]["name"], checked.spec["stall_seconds"]) == ("mse", None)


def test_a_job_can_be_submitted_streamed_extended_and_deleted(client):
    job = client.submit(TINY_JOB)
    events = list(client.stream(job.id))
    assert events == client.events(job.id)
    assert [event.data for event in events if event.type == "epoch"] == client.metrics(job.id)
    assert events[-1].data.status == "succeeded"

    client.resume(job.id, epochs=5, parallel={"strategy": "ddp", "devices": 2})
    later = client.stream(job.id, after=events[-1].id)
    assert [event.data.epoch for event in later if event.type == "epoch"] == [4, 5]
    assert client.wait(job.id).placement.world_size == 2

    client.delete(job.id)
    with pytest.raises(TrainportError, match=job.id):
        client.delete(job.id)


def test_wait_gives_up_on_time_and_returns_for_a_pause_or_a_cancel(client):
    job = client.submit(ENDLESS_JOB)
    try:
        with pytest.raises(TimeoutError, match=job.id):
            client.wait(job.id, timeout=0.1)
        client.pause(job.id)
        assert client.wait(job.id).status == "paused"
    finally:
        client.cancel(job.id)
    assert client.wait(job.id).status == "cancelled"


def test_lists_run_on_past_their_first_page(client, cluster, finished, monkeypatch):
    tag = f"a&b={uuid.uuid4()} #ü"
    ids = [client.submit(UNPLACEABLE_JOB | {"tags": [tag]}).id for _ in range(3)]
    for job_id in ids:
        client.cancel(job_id)

    def lists():
        of_job = (client.metrics, client.events, client.artifacts)
        return [client.models(), *(fetch(finished) for fetch in of_job)]

    whole = lists()
    monkeypatch.setattr("trainport.client.base.PAGE_SIZE", 2)
    monkeypatch.setattr("trainport.client.jobs.JOBS_PAGE_SIZE", 2)
    assert min(map(len, whole)) > 2
    assert lists() == whole
    assert [job.id for job in client.jobs(tag=tag, status="cancelled")] == ids[::-1]


def test_the_cluster_can_be_looked_at(client):
    assert client.health().version == trainport.__version__
    assert "worker" in [worker.name for worker in client.workers()]


def test_a_refusal_carries_its_code_status_and_fields(client):
    with pytest.raises(TrainportError, match=r"optimizer\.lr") as raised:
        client.submit(TINY_JOB | {"optimizer": {"lr": float("nan")}})
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.status) == ("invalid_request", 422)
    assert [fault.field for fault in error.errors] == ["optimizer.lr"]


@pytest.mark.parametrize("template", ["", ".", "..", "{}?x", "{}#x", "x/../{}", "{}\n", "ü\udcff"])
def test_an_id_cannot_change_the_route(client, finished, template):
    with pytest.raises(TrainportError) as raised:
        client.job(template.format(finished))
    assert raised.value.code == "not_found"


def test_a_download_has_the_recorded_hash_and_goes_where_it_is_told(client, finished, tmp_path):
    hashes = {artifact.name: artifact.sha256 for artifact in client.artifacts(finished)}
    weights = client.download(finished, to=tmp_path)
    renamed = client.download(finished, "model.json", to=tmp_path / "new" / "about.json")
    assert (weights, renamed) == (tmp_path / "model.safetensors", tmp_path / "new" / "about.json")
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == hashes["model.safetensors"]
    with pytest.raises(TrainportError, match=r"Did you mean 'model\.json'"):
        client.download(finished, "model.jsn", to=tmp_path)


@pytest.mark.parametrize("tail", [None, 0, 1, 10_000])
def test_following_a_log_gives_the_text_that_reading_it_does(client, finished, tail):
    assert client.logs(finished).count("\n") > 1
    assert "".join(client.follow_logs(finished, tail=tail)) == client.logs(finished, tail=tail)
