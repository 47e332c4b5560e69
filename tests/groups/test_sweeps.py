"""What the service makes of a sweep, with scripted workers."""

import pytest

from tests.groups.scripted import JOB, post, statuses, sweep_of, train, train_all
from tests.service.conftest import Service
from tests.support.fake_worker import epoch, started
from trainport.settings import ServiceSettings
from trainport_service.upkeep.backup import back_up
from trainport_service.upkeep.restore import restore

RATES = [number / 100 for number in range(16, 0, -1)]


def test_a_grid_tries_each_combination_once_with_one_seed_and_two_at_a_time(service):
    worker = service.fake(devices=4)
    parameters = {"optimizer.lr": [0.2, 0.1], "model": ["linear", "mlp"]}
    path = post(service, "sweep", {"job": JOB, "parameters": parameters, "max_parallel": 2})
    assert statuses(service.get(path)) == ["running", "running", "waiting", "waiting"]

    assert train_all(worker) == 4
    sweep = service.get(path)
    specs = [job["spec"] for job in service.get("/v1/jobs", group_id=sweep["id"])["data"]]
    assert len({(spec["optimizer"]["lr"], spec["model"]["name"]) for spec in specs}) == 4
    assert {spec["seed"] for spec in specs} == {sweep["job"]["seed"]}
    assert (sweep["status"], sweep["search"], sweep["best"]["number"]) == ("succeeded", "grid", 3)


def test_a_random_search_repeats_by_its_seed_and_keeps_to_its_ranges(service):
    parameters = {
        "optimizer.lr": {"min": 1e-5, "max": 1, "log": True},
        "batch_size": {"min": 8, "max": 64},
    }

    def drawn(seed):
        path = post(service, "sweep", {"job": JOB | {"seed": seed}, "parameters": parameters})
        return [trial["parameters"] for trial in service.get(path)["trials"]]

    first = drawn(1)
    assert first == drawn(1) != drawn(2)
    assert len(first) == 16
    assert all(each["batch_size"] in range(8, 65) for each in first)
    assert all(1e-5 <= each["optimizer.lr"] <= 1 for each in first)
    assert sum(each["optimizer.lr"] < 0.01 for each in first) > 4


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_halving_outlives_a_killed_service_and_finds_the_best(own_service, request, database):
    settings = {"lease_seconds": 600}
    if database == "postgresql":
        folder = request.getfixturevalue("tmp_path")
        settings["database_url"] = request.getfixturevalue("postgres").url_for(folder)
    service = own_service(**settings)
    worker = service.fake(devices=1)
    path = post(service, "sweep", sweep_of(RATES, halving=True, max_parallel=1))
    assert train_all(worker, most=17) == 17
    midway = worker.take()
    service.service.kill()
    service.start_service()
    train(worker, midway)
    train_all(worker)

    sweep = service.get(path)
    assert [trial["epochs"] for trial in sweep["trials"]] == [1] * 10 + [3] * 4 + [9] * 2
    assert statuses(sweep) == ["halved"] * 14 + ["succeeded"] * 2
    assert (sweep["status"], sweep["best"]["number"], sweep["rungs"]) == ("succeeded", 16, [1, 3])
    assert service.job(sweep["trials"][0]["job_id"])["status"] == "cancelled"
    assert service.get("/v1/sweeps", status="succeeded")["data"][0]["best"] == sweep["best"]
    service.call("POST", "/v1/prune", json={"older_than_seconds": 0})
    assert service.get("/v1/sweeps")["data"] == service.get("/v1/jobs")["data"] == []


def test_a_leader_that_diverges_is_not_crowned_and_gives_up_its_place(service):
    worker = service.fake(devices=1)
    path = post(service, "sweep", sweep_of([0.1, 0.2, 0.3], halving=True, max_parallel=1))
    train_all(worker, most=4)
    leader = worker.take()
    worker.report(leader, started(3), epoch(4, val_loss=1e-9), epoch(5, loss=None))
    assert service.get(path)["best"] is None
    worker.exit(leader, "failed", "diverged")
    train_all(worker)

    sweep = service.get(path)
    assert statuses(sweep) == ["failed", "succeeded", "halved"]
    assert sweep["trials"][0]["value"] < sweep["best"]["value"]
    assert sweep["best"]["number"] == 2


def test_without_validation_a_trial_is_as_good_as_its_last_epoch(service):
    worker = service.fake(devices=1)
    path = post(service, "sweep", sweep_of([9, 0.1]) | {"job": {"dataset": "synthetic"}})
    for losses in ([0.1, 1e20], [0.9, 0.8]):
        assignment = worker.take()
        worker.report(assignment, started(), epoch(1, losses[0]), epoch(2, losses[1]))
        worker.exit(assignment)
    sweep = service.get(path)
    assert (sweep["metric"], sweep["best"]["number"], sweep["best"]["value"]) == ("loss", 2, 0.8)


def test_a_sweep_whose_trials_all_fail_says_why(service):
    worker = service.fake(devices=1)
    path = post(service, "sweep", sweep_of([0.1]))
    worker.exit(worker.take(), "failed", "diverged")
    sweep = service.get(path)
    assert (sweep["status"], sweep["best"]) == ("failed", None)
    assert sweep["status_reason"].endswith("failed: Scripted.")


def test_a_trial_paused_by_hand_holds_the_sweep_until_it_is_resumed(service):
    path = post(service, "sweep", sweep_of([0.1, 0.2], halving=True))
    best = service.get(path)["trials"][0]["job_id"]
    service.order("pause", best)
    worker = service.fake(devices=1, online=False)
    train_all(worker)
    assert service.get(path)["status"] == "paused"
    service.order("resume", best)
    train_all(worker)
    assert statuses(service.get(path)) == ["succeeded", "halved"]


def test_cancel_ends_every_trial_and_delete_takes_the_jobs_along(service, refused):
    worker = service.fake(devices=1)
    path = post(service, "sweep", sweep_of(RATES[:4], halving=True, max_parallel=2))
    train_all(worker, most=1)
    running = worker.take()
    refused(service.http.delete(path), 409, "sweep_active")
    stopping = service.call("POST", f"{path}/cancel").json()
    assert statuses(stopping) == ["cancelled", "running", "cancelled", "cancelled"]
    train(worker, running)
    assert service.call("POST", f"{path}/cancel").json()["status"] == "cancelled"
    assert {job["status"] for job in service.get("/v1/jobs")["data"]} == {"cancelled"}

    service.call("DELETE", f"/v1/jobs/{running.job_id}")
    assert service.get(path)["trials"][1]["job_id"] is None
    service.call("DELETE", path)
    assert service.get("/v1/jobs")["data"] == service.files() == []
    refused(service.http.get(path), 404, "not_found")


def test_prune_spares_the_ended_trials_of_a_sweep_that_goes_on(service):
    worker = service.fake(devices=1)
    path = post(service, "sweep", sweep_of([0.1, 0.2]))
    train_all(worker, most=1)
    assert service.call("POST", "/v1/prune", json={"older_than_seconds": 0}).json()["jobs"] == 0
    assert service.get(path)["best"]["job_id"]


def test_a_restored_sweep_goes_on_from_a_trial_that_was_just_reaching_its_rung(tmp_path):
    for name in ("live", "restored"):
        (tmp_path / name).mkdir()
    with Service(tmp_path / "live") as live:
        worker = live.fake(devices=1)
        path = post(live, "sweep", sweep_of([0.2, 0.1], halving=True, max_parallel=1))
        worker.report(worker.take(), started(), epoch(1, val_loss=5))
        back_up(ServiceSettings(data_dir=live.data_dir), tmp_path / "backup")
    restore(ServiceSettings(data_dir=tmp_path / "restored" / "service"), tmp_path / "backup")
    with Service(tmp_path / "restored") as restored:
        train_all(restored.fake("other", devices=1, online=False))
        assert statuses(restored.get(path)) == ["halved", "succeeded"]


def test_trials_obey_their_owners_quota_and_key(team, refused):
    team.fake(devices=4)
    ida = team.member("ida", max_devices=1)
    sweep = ida.post("/v1/sweeps", json=sweep_of(RATES[:3])).json()
    assert statuses(sweep) == ["running", "queued", "queued"]
    assert "quota" in sweep["trials"][1]["status_reason"]
    assert team.job(sweep["trials"][0]["job_id"])["owner"] == "ida"

    wide = {"job": JOB, "parameters": {"parallel.devices": [1, 2]}}
    assert (
        "--max-devices"
        in refused(ida.post("/v1/sweeps", json=wide), 422, "invalid_request")["detail"]
    )
    code = {"name": "custom", "code": "class Net: ...", "class": "Net"}
    smuggled = {"job": JOB, "parameters": {"model": ["linear", code]}}
    refused(ida.post("/v1/sweeps", json=smuggled), 403, "code_not_allowed")
    compared = {"job": JOB | {"model": code}}
    refused(ida.post("/v1/comparisons", json=compared), 403, "code_not_allowed")


def test_a_repeated_submit_makes_one_sweep(service, refused):
    def submit(rates):
        return service.http.post(
            "/v1/sweeps", json=sweep_of(rates), headers={"Idempotency-Key": "k"}
        )

    assert submit([0.1]).json()["id"] == submit([0.1]).json()["id"]
    refused(submit([0.2]), 422, "idempotency_key_reused")
    assert len(service.get("/v1/jobs")["data"]) == 1


@pytest.mark.parametrize(
    ("changes", "field", "advice"),
    [
        ({"parameters": {"lr": [0.1]}}, "parameters.lr", "Did you mean 'optimizer.lr'?"),
        ({"parameters": {"epochs": 3}}, "parameters.epochs", "a list of values, or a range"),
        ({"parameters": {"epochs": [1, 0]}}, "parameters.epochs", "With epochs = 0"),
        ({"parameters": {"epochs": {"min": 3, "max": 3}}}, "parameters.epochs", "less than max"),
        ({"parameters": {"epochs": {"min": 1, "max": 2.5}}}, "parameters.epochs", "whole"),
        ({"parameters": {"shuffle": {"min": 0, "max": 1}}}, "parameters.shuffle", "Give a list"),
        ({"parameters": {"seed": {"min": 0, "max": 9, "log": True}}}, "parameters.seed", "than 0"),
        ({"parameters": {"seed": [*range(99)], "epochs": [1, 2, 3]}}, "trials", "297"),
        ({"metric": "val_accuracy"}, "metric", "val_rmse"),
        ({"halving": {"min_epochs": 9}}, "halving", "Raise job.epochs"),
        ({"job": JOB | {"dataset": "ds_none"}}, "job.dataset", "GET /v1/datasets"),
    ],
)
def test_a_bad_sweep_is_refused_whole_with_its_field(service, refused, changes, field, advice):
    reply = service.http.post("/v1/sweeps", json=sweep_of([0.1]) | changes)
    (error,) = refused(reply, 422, "invalid_request")["errors"]
    assert error["field"] == field
    assert advice in error["message"]
    assert service.get("/v1/jobs")["data"] == []


@pytest.mark.parametrize("kind", ["comparison", "sweep"])
def test_the_documented_examples_run_as_they_are(service, kind):
    worker = service.fake()
    body = service.get("/openapi.json")["paths"][f"/v1/{kind}s"]["post"]["requestBody"]
    examples = body["content"]["application/json"]["examples"].values()
    paths = [post(service, kind, example["value"]) for example in examples]
    train_all(worker)
    assert [service.get(path)["status"] for path in paths] == ["succeeded"] * 2
