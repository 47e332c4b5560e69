"""Comparisons and sweeps on a real worker."""

import itertools

import pytest

JOB = {
    "model": {"name": "mlp", "hidden": [16]},
    "dataset": {"name": "synthetic", "samples": 400, "validation": 0.25},
    "batch_size": 50,
    "optimizer": {"name": "sgd", "lr": 0.01},
    "epochs": 4,
    "seed": 1,
}


def finish(cluster, kind, body):
    group = cluster.call("POST", f"/v1/{kind}", json=body).json()
    group = cluster.call("GET", f"/v1/{kind}/{group['id']}", params={"wait": 60}).json()
    assert group["status"] == "succeeded", group
    return group


def test_a_comparison_trains_the_same_model_three_ways_in_turn(cluster):
    job = {name: value for name, value in JOB.items() if name != "seed"}
    comparison = finish(cluster, "comparisons", {"job": job})

    results = comparison["results"]
    labels = [result["label"] for result in results]
    assert labels == ["single on 1 device", "dp on 3 devices", "ddp on 3 devices"]
    jobs = [cluster.job(result["job_id"]) for result in results]
    assert {(job["spec"]["seed"], job["spec"]["micro_batch_size"]) for job in jobs} == {
        (comparison["job"]["seed"], 17)
    }
    assert all(a["finished_at"] <= b["started_at"] for a, b in itertools.pairwise(jobs))
    for result in results:
        warm = cluster.metrics(result["job_id"])[1:]
        seconds = sum(epoch["samples"] / epoch["samples_per_second"] for epoch in warm)
        assert result["samples_per_second"] == pytest.approx(3 * 300 / seconds)
        assert result["max_loss_gap"] < 1e-4
    assert 0 < results[2]["exchange_share"] <= 1
    assert comparison["recommendation"].startswith("Use ")


def test_a_halved_sweeps_winner_is_the_job_that_was_never_paused(cluster):
    body = {
        "job": JOB | {"deterministic": True},
        "parameters": {"optimizer.lr": [1e-5, 1e6, 0.05, 1e-3]},
        "halving": {"factor": 2},
        "max_parallel": 1,
    }
    sweep = finish(cluster, "sweeps", body)

    assert [trial["status"] for trial in sweep["trials"]] == [
        "halved",
        "failed",
        "succeeded",
        "halved",
    ]
    assert cluster.job(sweep["trials"][1]["job_id"])["error"]["code"] == "diverged"
    assert sweep["best"]["parameters"] == {"optimizer.lr": 0.05}
    winner = cluster.job(sweep["best"]["job_id"])
    assert [attempt["end_reason"] for attempt in winner["attempts"]].count("paused") == 2
    unpaused = cluster.run(winner["spec"])
    assert unpaused["losses"] == winner["losses"]
    assert sweep["best"]["value"] == unpaused["best"]["val_loss"]
