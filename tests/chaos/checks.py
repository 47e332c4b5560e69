"""What must hold after the faults. Each check yields a line for each thing that is wrong."""

import sqlite3
from contextlib import closing

import pytest

from trainport.files import PARTIAL_SUFFIX

WEIGHT_FILES = ("model.safetensors", "last.safetensors")
# The promise to the bit is about weights. A loss is summed in an order that follows the ranks.
_LOSS_TOLERANCE = 1e-9


def lost_or_doubled(acknowledged, listed):
    for job_id in sorted(set(acknowledged) - set(listed)):
        yield f"{job_id} was acknowledged, and is lost"
    for job_id in sorted(set(listed) - set(acknowledged)):
        yield f"{job_id} exists, though no submit returned it"


def differences(cluster, job_id, calm_id):
    job, calm = cluster.job(job_id), cluster.job(calm_id)
    for run in (job, calm):
        if run["status"] != "succeeded":
            yield f"{run['id']} is {run['status']}: {run['error'] or run['status_reason']}"
            return
    epochs, calm_epochs = cluster.metrics(job_id), cluster.metrics(calm_id)
    numbers = [epoch["epoch"] for epoch in epochs]
    if numbers != list(range(1, len(calm_epochs) + 1)):
        yield f"{job_id} lists the epochs {numbers}, and its calm run {len(calm_epochs)}"
    for ours, theirs in zip(map(_untimed, epochs), map(_untimed, calm_epochs), strict=False):
        if ours != pytest.approx(theirs, rel=_LOSS_TOLERANCE):
            yield f"{job_id} has the epoch {ours}, and its calm run {theirs}"
            break
    for name in WEIGHT_FILES:
        if cluster.artifact(job_id, name) != cluster.artifact(calm_id, name):
            yield f"{job_id} has another {name} than its calm run, {calm_id}"


def broken_events(job_id, stored, streamed):
    if [event.id for event in stored] != list(range(1, len(stored) + 1)):
        yield f"{job_id} has a gap or a repeat in its event ids"
    if streamed != stored:
        yield f"{job_id} has {len(stored)} events, which are not the {len(streamed)} streamed"
    epochs = [(event.attempt, event.data.epoch) for event in stored if event.type == "epoch"]
    if len(set(epochs)) < len(epochs):
        yield f"{job_id} has an epoch twice from one attempt"


def lost_progress(job_id, events):
    """Starting afresh after every fault would give the calm run's weights too."""
    epochs_safe = 0
    for event in events:
        if event.type == "checkpoint":
            epochs_safe = event.data.epoch
        elif event.type == "epoch" and event.data.epoch <= epochs_safe:
            yield f"{job_id} trained epoch {event.data.epoch} again, though a checkpoint held it"


def stray_files(folder, temporary_dir, seaweed=None, place=None):
    """For a cluster that is at rest, and has not swept up by starting again."""
    (files,) = folder.glob("service/files/*")
    with closing(sqlite3.connect(folder / "service" / "service.db")) as database:
        query = "SELECT file_id FROM checkpoints UNION SELECT file_id FROM artifacts"
        recorded = {files / name for (name,) in database.execute(query)}
    stored = set(files.iterdir())
    if seaweed:
        yield from (f"{path} is left behind" for path in sorted(stored))
        yield from (f"{each['Key']} is left unfinished" for each in seaweed.unfinished(place))
        recorded = {path.name for path in recorded}
        stored = set(seaweed.files(place))
    temporary = {
        *temporary_dir.iterdir(),
        *folder.glob("*/workers/*/scratch/*"),
        *folder.rglob(f"*{PARTIAL_SUFFIX}"),
    }
    yield from (f"{path} is recorded, and missing" for path in sorted(recorded - stored))
    yield from (
        f"{path} is left behind" for path in sorted(temporary | (stored - recorded), key=str)
    )


def stray_processes(processes, allowed=()):
    for process in processes:
        if process.pid not in allowed:
            yield f"{process} is left behind"


def tracebacks(programs):
    for program in programs:
        if count := program.log.read_text(errors="replace").count("Traceback"):
            yield f"{program.log} holds {count} tracebacks"


def _untimed(epoch):
    left_out = ("seconds", "samples_per_second", "exchange_share", "metrics")
    measured = {key for key in epoch if key not in left_out and epoch[key] is not None}
    return {key: epoch[key] for key in measured} | epoch["metrics"]
