"""Submitting, listing and steering jobs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.bench import Bench
from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch, exited, offer, progressed, started
from trainport.refusal import Refusal
from trainport.resources import Job


def statuses(service, job_id):
    return [e["data"]["status"] for e in service.events(job_id) if e["type"] == "status"]


def test_a_submitted_job_shows_a_spec_that_repeats_it(service):
    reply = service.call("POST", "/v1/jobs", json={"dataset": "synthetic", "name": "<b>é</b>"})
    job = Job.model_validate_json(reply.content)
    assert reply.status_code == 201
    assert service.get(reply.headers["location"]) == reply.json()
    assert (job.status, job.owner, job.name, job.attempt) == ("queued", "local", "<b>é</b>", 0)
    assert job.spec["seed"] is not None
    assert service.job(service.submit(job.spec))["spec"] == job.spec


def test_a_dry_run_queues_nothing(service):
    reply = service.call("POST", "/v1/jobs?dry_run=true", json=TINY_JOB)
    assert reply.status_code == 200
    assert reply.json()["spec"]["loss"] == {"name": "mse"}
    assert service.get("/v1/jobs")["data"] == []


def test_an_idempotency_key_makes_one_job_however_often_it_is_sent(service, refused):
    def post(spec):
        return service.http.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(8) as pool:
        (job_id,) = {reply.json()["id"] for reply in pool.map(post, [TINY_JOB] * 8)}
    assert post(dict(reversed(TINY_JOB.items()))).json()["id"] == job_id
    problem = refused(post(TINY_JOB | {"epochs": 4}), 422, "idempotency_key_reused")
    assert job_id in problem["detail"]
    assert len(service.get("/v1/jobs")["data"]) == 1


def test_the_list_is_newest_first_and_can_be_filtered_and_paged(service):
    ids = [service.submit(TINY_JOB | {"tags": ["odd", "odd"] * (n % 2)}) for n in range(5)]
    service.order("cancel", ids[3])

    def listed(**params):
        page = service.get("/v1/jobs", **params)
        return [ids.index(job["id"]) for job in page["data"]], page["has_more"]

    assert listed(limit=2) == ([4, 3], True)
    assert listed(tag="odd") == ([3, 1], False)
    assert listed(tag="odd", status="queued", owner="local") == ([1], False)
    assert listed(owner="nobody") == ([], False)
    service.call("DELETE", f"/v1/jobs/{ids[3]}")
    assert listed(limit=3, after=ids[3]) == ([2, 1, 0], False)


@pytest.fixture(params=["sqlite", "postgresql"])
def bench(request, tmp_path):
    is_remote = request.param == "postgresql"
    url = request.getfixturevalue("postgres").url_for(tmp_path) if is_remote else None
    with Bench(tmp_path, database_url=url) as running:
        yield running


def test_a_job_is_found_by_a_part_of_its_name_or_id_in_any_case(bench):
    names = ["Überlauf Straße", "ΟΔΟΣ", "İzmir", "50%_off", "50 of", 'a\\"b', "cafe\u0301", None]
    ids = [bench.submit(name=name, tags=[f"t{n % 2}", "über"]) for n, name in enumerate(names)]

    def found(q, limit=100, **filters):
        return [ids.index(job.id) for job in bench.jobs(limit, q=q, **filters)]

    one_each = ["üBER", "οδοσ", "izmir", "%", "0 OF", '\\"', "CAFÉ", ids[7][-9:].upper()]
    assert [found(q) for q in one_each] == [[index] for index in range(8)]
    assert (found("STRASSE"), found("%_o"), found("0_of")) == ([0], [3], [])
    assert found("synthetic") == found("null") == found("\0") == []
    assert found("") == found("JOB_") == [7, 6, 5, 4, 3, 2, 1, 0]
    assert (found(" ", limit=1), found(" ", after=ids[4]), found("R", tag="t1")) == ([4], [0], [])
    assert found("R", tag="t0", sort="name") == [2, 0]


def test_the_list_is_sorted_over_all_of_its_pages(bench):
    ids, worker = [], offer(devices=1)
    for name, loss, val_loss in [("b", 3, 0.5), ("C", 1, 0.7), ("a", 2, None)]:
        ids.append(bench.submit(name=name))
        (assignment,) = bench.sync(worker).run
        bench.report(assignment, epoch(1, loss, val_loss), exited("succeeded"))
    for owner, priority in [("ann", 0), ("ann", 0), ("ann", 5), ("bob", 0)]:
        ids.append(bench.submit(owner, priority=priority, parallel={"devices": 9}))

    def listed(**listing):
        found = []
        while page := bench.jobs(2, after=found[-1] if found else None, **listing):
            found += [job.id for job in page]
        return [ids.index(job_id) for job_id in found]

    orders = ["created_at", "name", "-name", "loss", "val_loss", "-val_loss"]
    expected = [[0, 1, 2], [2, 0, 1], [1, 0, 2], [1, 2, 0], [0, 1, 2], [1, 0, 2]]
    assert [listed(sort=sort, ended=True) for sort in orders] == expected
    assert listed(sort="queue", ended=False) == [5, 6, 3, 4]
    with pytest.raises(Refusal, match="no longer in this list"):
        bench.jobs(sort="queue", status="queued", after=ids[0])


def test_the_submitted_spec_has_no_default_filled_in_and_no_secret(own_service):
    service = own_service(allow_code=True)
    asked = {"dataset": {"name": "synthetic"}, "optimizer": {"name": "sgd"}, "stall_seconds": None}
    assert service.get(f"/v1/jobs/{service.submit(asked)}/spec") == asked
    job_id = service.submit({"script": {"code": "pass", "env": {"TOKEN": "secret"}}})
    reply = service.call("GET", f"/v1/jobs/{job_id}/spec")
    assert list(reply.json()["script"]["env"]) == ["TOKEN"]
    assert "secret" not in reply.text


def test_a_queued_job_always_says_what_it_waits_for(service):
    def submit(**parallel):
        return service.call("POST", "/v1/jobs", json=TINY_JOB | {"parallel": parallel}).json()

    first = submit()
    assert "trainport worker" in first["status_reason"]
    assert service.events(first["id"])[0]["data"]["status_reason"] == first["status_reason"]
    service.fake("box", 2)
    assert service.job(first["id"])["status_reason"] is None
    assert "largest has 2" in submit(devices=3)["status_reason"]
    assert "has GPUs" in submit(accelerator="cuda")["status_reason"]
    assert "Did you mean 'box'?" in submit(workers=["bxo"])["status_reason"]
    wide = submit(devices=2)
    assert wide["status_reason"] == "Waiting for 2 free devices: box has 1 of 2 free."
    assert submit()["status"] == "running"  # It borrows the device that is kept for the wide one.
    assert "behind other jobs" in submit()["status_reason"]


def test_jobs_far_back_in_the_queue_have_their_reason_too(service):
    service.fake()
    for _ in range(20):
        service.submit(TINY_JOB | {"parallel": {"devices": 9}})
    reasons = {job["status_reason"] for job in service.get("/v1/jobs")["data"]}
    assert ["large enough" in reason for reason in reasons] == [True]


def test_placement_decides_what_depends_on_the_hardware(service):
    worker = service.fake("gpu", 3, accelerator="cuda", has_bf16=True)
    job = service.job(service.submit(TINY_JOB | {"parallel": "ddp", "precision": "auto"}))
    assignment = worker.take()
    assert assignment.spec.model_dump(mode="json") == job["spec"]
    assert (assignment.strategy, assignment.devices) == ("ddp", [0, 1, 2])
    assert (job["spec"]["micro_batch_size"], job["spec"]["precision"]) == (34, "bf16")
    assert (job["placement"]["backend"], job["placement"]["world_size"]) == ("nccl", 3)
    assert job["placement"]["workers"][0]["devices"] == ["cuda:0", "cuda:1", "cuda:2"]
    shown = service.worker("gpu")
    assert [device["job_id"] for device in shown["devices"]] == [job["id"]] * 3
    assert shown["free_devices"] == 0


def test_status_with_wait_holds_until_the_job_has_ended(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(service.get, f"/v1/jobs/{job_id}", wait=60)
        worker.report(assignment, started(), epoch(1))
        assert service.get(f"/v1/jobs/{job_id}", wait=0.1)["status"] == "running"
        worker.exit(assignment, reason="Stopped early.")
        job = held.result(30)
    assert (job["status"], job["status_reason"]) == ("succeeded", "Stopped early.")
    assert job["finished_at"] == job["attempts"][0]["finished_at"]
    assert job["placement"]["workers"][0]["name"] == "fake"


@pytest.mark.parametrize(("verb", "status"), [("cancel", "cancelled"), ("pause", "paused")])
def test_a_queued_job_stops_at_once_and_a_running_one_when_its_worker_confirms(
    service, verb, status
):
    worker = service.fake(devices=1)
    running, queued = service.submit(TINY_JOB), service.submit(TINY_JOB)
    assignment = worker.take()
    for _ in range(2):
        assert service.order(verb, queued)["status"] == status
        job = service.order(verb, running)
        assert job["status"] == "running"
        assert "waiting for the worker" in job["status_reason"]
    assert worker.sync().stop == [assignment.id]
    assert worker.sync(stopping=[assignment.id]).stop == []
    assert service.worker()["free_devices"] == 0
    worker.exit(assignment, "stopped")
    job = service.order(verb, running)
    assert (job["status"], job["attempts"][0]["end_reason"]) == (status, status)
    assert statuses(service, running) == ["queued", "running", status]
    assert statuses(service, queued) == ["queued", status]


def test_neither_pause_nor_resume_takes_back_a_cancel(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    assignment = worker.take()
    for verb in ("pause", "cancel", "pause"):
        service.order(verb, job_id)
    assert service.http.post(f"/v1/jobs/{job_id}/resume").status_code == 409
    worker.exit(assignment, "stopped")
    assert service.job(job_id)["status"] == "cancelled"


def test_resume_withdraws_a_pause_even_after_the_worker_began_to_stop(service):
    worker, job_id = service.fake(), service.submit(TINY_JOB | {"max_attempts": 1})
    assignment = worker.take()
    service.order("pause", job_id)
    assert service.order("resume", job_id)["status_reason"] is None
    assert worker.sync().stop == []
    worker.exit(assignment, "stopped")
    assert worker.take().attempt == 2


def test_resume_with_changes_needs_a_job_at_rest_and_is_safe_to_repeat(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    first = worker.take()
    changes = {"parallel": "ddp", "epochs": 9}
    refused(service.http.post(f"/v1/jobs/{job_id}/resume", json=changes), 409, "job_active")
    service.order("pause", job_id)
    worker.exit(first, "stopped")
    for _ in range(2):
        job = service.order("resume", job_id, **changes)
        assert (job["status"], job["attempt"], job["progress"]["epochs"]) == ("running", 2, 9)
    second = worker.take()
    assert (second.devices, second.spec.epochs) == ([0, 1], 9)
    assert second.spec.micro_batch_size == first.spec.micro_batch_size


def test_a_job_that_succeeded_goes_on_only_with_more_epochs(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB)
    worker.exit(worker.take())
    done = service.job(job_id)
    for verb in ("resume", "pause", "cancel"):
        assert service.order(verb, job_id) == done
    fewer = service.http.post(f"/v1/jobs/{job_id}/resume", json={"epochs": 2})
    assert refused(fewer, 422, "invalid_request")["errors"][0]["field"] == "epochs"
    job = service.order("resume", job_id, epochs=4)
    assert (job["status"], job["finished_at"]) == ("running", None)


def test_a_job_with_max_steps_goes_on_only_with_more_of_what_ended_it(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB | {"epochs": 2, "max_steps": 15})
    assert service.job(job_id)["progress"]["epochs"] == 0

    def end_at(step):
        assignment = worker.take()
        worker.report(assignment, started(1, 15), epoch(2, step))
        worker.report(assignment, progressed(2, step, epochs=2, steps=step))
        worker.exit(assignment)
        return assignment.spec.epochs, assignment.spec.max_steps

    def refusal(**changes):
        reply = service.http.post(f"/v1/jobs/{job_id}/resume", json=changes)
        return refused(reply, 422, "invalid_request")["detail"]

    end_at(15)
    assert "ended at its max_steps, 15" in refusal(epochs=3)
    assert service.order("resume", job_id, max_steps=15)["status"] == "succeeded"
    for _ in range(2):
        assert service.order("resume", job_id, max_steps=25)["status"] == "running"
    assert end_at(20) == (2, 25)
    assert [(each["epoch"], each["loss"]) for each in service.metrics(job_id)] == [(2, 20)]
    assert "more `epochs`" in refusal(max_steps=30)
    service.order("resume", job_id, epochs=3)
    assert end_at(25) == (3, 25)
    service.order("resume", job_id, epochs=4, max_steps=35)
    assert end_at(35) == (4, 35)


def test_only_an_ended_job_is_deleted_and_its_files_go_with_it(service, refused):
    worker, job_id = service.fake(), service.submit(TINY_JOB | {"tags": ["gone"]})
    assignment = worker.take()
    worker.put_checkpoint(assignment, 1)
    worker.put_artifact(assignment, "model.safetensors")
    problem = refused(service.http.delete(f"/v1/jobs/{job_id}"), 409, "job_active")
    assert f"/v1/jobs/{job_id}/cancel" in problem["detail"]
    worker.exit(assignment)
    assert len(service.files()) == 2
    with ThreadPoolExecutor() as pool:
        held = pool.submit(service.http.get, f"/v1/jobs/{job_id}/events?after=99&wait=60")
        assert service.http.delete(f"/v1/jobs/{job_id}").status_code == 204
        refused(held.result(30), 404, "not_found")
    assert service.files() == []
    assert service.get("/v1/jobs", tag="gone")["data"] == []


def test_models_and_workers_are_paged_like_every_list(service):
    for name in ("a", "b"):
        service.fake(name)
    for path, key in (("/v1/models", "name"), ("/v1/workers", "id")):
        everything = service.get(path)["data"]
        assert service.get(path, limit=1) == {"data": everything[:1], "has_more": True}
        assert service.get(path, after=everything[0][key])["data"] == everything[1:]
