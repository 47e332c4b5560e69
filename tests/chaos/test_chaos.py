"""A short chaos run, and proof that its checks can fail."""

import os
from random import Random

import psutil

from tests.chaos import checks, faults
from tests.chaos.bucket_faults import BUCKET_FAULTS
from tests.chaos.jobs import calm_twin, draw_job
from tests.chaos.storm import run
from trainport import Client

# Each of these costs seconds, so they are left to the full run.
SLOW_KINDS = {
    faults.kill_fork_server,
    faults.kill_worker,
    faults.terminate_worker,
    faults.kill_service,
    faults.freeze_service_beyond_lease,
    *BUCKET_FAULTS,
}


def test_jobs_come_through_a_storm_of_faults_unchanged(tmp_path):
    kinds = [kind for kind in faults.WEIGHTS if kind not in SLOW_KINDS]
    outcome = run(tmp_path, seed=0, jobs=2, faults=len(kinds), kinds=kinds)
    assert outcome.problems == []
    assert len(outcome.faults) == len(kinds) - len(outcome.left_out)
    assert not (outcome.left_out and os.environ.get("CI"))
    assert {"crashed", "worker_lost", "paused"} <= set(outcome.attempts)


def test_another_seed_or_a_missing_epoch_is_noticed(cluster):
    spec = calm_twin(draw_job(Random(0), 0)) | {"epochs": 2}
    calm, same, reseeded, shorter = (
        cluster.run(spec | changes)["id"] for changes in ({}, {}, {"seed": 1}, {"epochs": 1})
    )
    assert list(checks.differences(cluster, same, calm)) == []
    epoch, best, last = checks.differences(cluster, reseeded, calm)
    assert "has the epoch" in epoch
    assert "another model.safetensors" in best
    assert "another last.safetensors" in last
    assert "lists the epochs [1]," in next(checks.differences(cluster, shorter, calm))


def test_lost_and_doubled_jobs_and_events_are_noticed(cluster):
    lost, doubled = checks.lost_or_doubled(acknowledged=["a", "b"], listed=["b", "c"])
    assert lost.startswith("a was acknowledged")
    assert doubled.startswith("c exists")
    with Client(cluster.url) as client:
        events = client.events(cluster.run({"dataset": "synthetic", "epochs": 1})["id"])
    epochs = [event for event in events if event.type == "epoch"]
    assert list(checks.broken_events("job", events, events)) == []
    assert len(list(checks.broken_events("job", events + epochs, events))) == 3
    assert list(checks.lost_progress("job", events)) == []
    assert list(checks.lost_progress("job", events + epochs))


def test_files_and_processes_left_behind_are_noticed(cluster, tmp_path):
    (scratch,) = cluster.folder.glob("worker/workers/*/scratch")
    (files,) = cluster.data_dir.glob("files/*")
    for folder in (tmp_path, scratch, files):
        stray = folder / "stray"
        stray.touch()
        found = list(checks.stray_files(cluster.folder, tmp_path))
        stray.unlink()
        assert f"{stray} is left behind" in found
    assert list(checks.stray_processes([psutil.Process()]))
