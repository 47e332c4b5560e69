import json
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.commands import call, in_terminal, run, started
from tests.client.stand_ins import serving, unused_port
from tests.support.cluster import ENDLESS_JOB, TINY_JOB, wait_until
from trainport import Client, __version__


@pytest.fixture
def endless(cluster):
    job_id = cluster.submit(ENDLESS_JOB | {"dataset": {"name": "synthetic", "samples": 2000}})
    yield job_id
    cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    cluster.wait(job_id)


def table_rows(text):
    """The epoch and the loss of each row in a table of losses."""
    return [(int(e), float(loss)) for e, loss in re.findall(r"(?m)^ +(\d+) +(\S+) .*s\r?$", text)]


def test_the_version_is_the_packages():
    assert run("--version").stdout == f"trainport {__version__}\n"


def test_a_job_goes_from_a_file_to_downloaded_weights(trainport, cluster, tmp_path):
    tag = uuid.uuid4().hex
    (tmp_path / "job.json").write_text(json.dumps(TINY_JOB | {"tags": [tag]}))
    shown = trainport("submit", tmp_path / "job.json", "--watch").stdout
    job_id = shown.split()[0]
    losses = [(e["epoch"], pytest.approx(e["loss"], abs=1e-4)) for e in cluster.metrics(job_id)]
    assert table_rows(shown) == losses
    assert f"{job_id} succeeded" in shown
    assert "\x1b" not in shown

    assert json.loads(trainport("jobs", "--tag", tag, "--json").stdout) == [cluster.job(job_id)]
    found = json.loads(trainport("jobs", "--search", job_id[-12:].upper(), "--json").stdout)
    assert [job["id"] for job in found] == [job_id]
    asked = json.loads(trainport("spec", job_id).stdout)
    assert asked == TINY_JOB | {"model": {"name": "linear"}, "tags": [tag]}
    events = trainport("watch", job_id, "--json").stdout.splitlines()
    assert list(map(json.loads, events)) == cluster.events(job_id)
    assert trainport("logs", job_id, "--follow").stdout == cluster.logs(job_id)

    saved = trainport("download", job_id, cwd=tmp_path).stdout.split()
    assert f"{job_id}/model.safetensors" in saved
    for path in (tmp_path / name for name in saved):
        assert path.read_bytes() == cluster.artifact(job_id, path.name)

    trainport("delete", job_id)
    assert job_id in trainport("status", job_id, expect=2).stderr


def test_a_failed_job_exits_with_1_and_says_why(trainport):
    spec = TINY_JOB | {"optimizer": {"name": "sgd", "lr": 1e9}, "epochs": 50}
    result = trainport("submit", "-", "--watch", "--json", input=json.dumps(spec), expect=1)
    job = json.loads(result.stdout)
    assert job["error"]["message"] in result.stderr
    assert "diverged" in trainport("status", job["id"], expect=1).stdout


def test_a_refused_field_is_shown_with_its_line(trainport):
    spec = "dataset: synthetic\noptimizer:\n  name: sgd\n  lr: -1\nepocs: 3\n"
    result = trainport("submit", "-", input=spec, expect=2)
    assert "line 4: optimizer.lr" in result.stderr
    assert re.search(r"line 5: epocs.*epochs", result.stderr)
    assert result.stdout == ""


def test_pause_waits_and_resume_changes_only_what_it_is_told(trainport, cluster):
    parallel = {"strategy": "single", "accelerator": "cpu", "device_ids": [1]}
    job_id = trainport("submit", "-", input=json.dumps(ENDLESS_JOB | {"parallel": parallel})).stdout
    job_id = job_id.removesuffix("\n")
    try:
        assert trainport("pause", job_id).stdout.startswith(f"{job_id} paused")
        assert f"trainport resume {job_id}" in trainport("watch", job_id, expect=4).stdout
        assert f"trainport cancel {job_id}" in trainport("delete", job_id, expect=2).stderr
        resumed = trainport("resume", job_id, "--devices", 2, "--epochs", 200_000, "--json")
    finally:
        cancelled = trainport("cancel", job_id, "--json")
    spec = json.loads(resumed.stdout)["spec"]
    changed = {"strategy": "auto", "accelerator": "cpu", "devices": 2, "device_ids": None}
    assert changed.items() <= spec["parallel"].items()
    assert spec["epochs"] == 200_000
    assert json.loads(cancelled.stdout)["status"] == "cancelled"


def test_watch_says_what_a_job_waits_for_and_ctrl_c_only_detaches(cluster, tmp_path):
    job_id = cluster.submit(TINY_JOB | {"parallel": {"workers": ["absent"]}})
    try:
        with started("watch", job_id, "--url", cluster.url, log=tmp_path / "log") as watch:
            watch.says(cluster.job(job_id)["status_reason"])
            watch.send_signal(signal.SIGINT)
            assert watch.wait() == 130
            watch.says(f"trainport watch {job_id} --url {cluster.url}")
        assert cluster.job(job_id)["status"] == "queued"
    finally:
        cluster.call("POST", f"/v1/jobs/{job_id}/cancel")


def test_watch_and_stream_miss_nothing_when_the_service_is_killed(cluster, endless, tmp_path):
    log = tmp_path / "log"
    events = []
    with (
        Client(cluster.url, reconnect_seconds=60) as client,
        ThreadPoolExecutor() as pool,
        started("watch", endless, "--url", cluster.url, log=log) as watch,
    ):
        streaming = pool.submit(lambda: [events.append(e) for e in client.stream(endless)])
        try:
            wait_until(lambda: events and table_rows(log.read_text()), "the first epoch")
            cluster.service.kill()
            try:
                before = len(table_rows(watch.says("The service is away")))
            finally:
                cluster.start_service()
            wait_until(lambda: len(table_rows(log.read_text())) > before, "later epochs")
        finally:
            client.cancel(endless)
        assert watch.wait() == 4
        streaming.result()
    assert [event.id for event in events] == [event["id"] for event in cluster.events(endless)]
    epochs = [epoch for epoch, _ in table_rows(log.read_text())]
    assert epochs == list(range(1, len(cluster.metrics(endless)) + 1))


def test_a_terminal_gets_a_progress_bar(cluster):
    job_id = cluster.submit(TINY_JOB)
    screen = in_terminal("watch", job_id, "--url", cluster.url)
    assert re.search("━.*100%", screen)


@pytest.mark.parametrize("command", ["jobs", "status", "logs"])
def test_users_text_is_neither_markup_nor_an_escape(cluster, command):
    text = "[/b]:smile:\x1b]0;title\x07\x9b2J\u202e"
    job = cluster.run(TINY_JOB) | {"name": text, "status_reason": text}
    replies = {"jobs": json.dumps({"data": [job]}), "status": json.dumps(job), "logs": text}
    arguments = [command] if command == "jobs" else [command, job["id"]]
    with serving(lambda exchange: exchange.reply(200, replies[command].encode())) as server:
        screen = in_terminal(*arguments, "--url", server.url)
    assert r"[/b]:smile:\x1b]0;title\x07\x9b2J\u202e" in screen
    assert "\x1b]" not in screen


def test_a_download_stays_in_its_folder(trainport, cluster, tmp_path):
    job_id = cluster.run(TINY_JOB)["id"]
    result = trainport("download", job_id, "../model.json", "-o", tmp_path / "in", expect=2)
    assert "outside" in result.stderr


def test_workers_and_models_are_listed(trainport):
    assert re.search(r"(?m)^worker +online +\d/3 ", trainport("workers").stdout)
    assert re.search(r"(?m)^small_cnn +images ", trainport("models").stdout)


def test_a_job_waits_in_its_place_while_the_worker_is_drained(trainport, cluster):
    try:
        assert trainport("workers", "drain", "worker").stdout == "worker is draining\n"
        job_id = cluster.submit(TINY_JOB)
        assert re.search(rf"{job_id} +queued #1 ", trainport("jobs").stdout)
        assert re.search(r"queue +#1 ", trainport("status", job_id).stdout)
        assert "worker" in trainport("workers", "remove", "worker", expect=2).stderr
    finally:
        undrained = trainport("workers", "undrain", "worker", "--json")
    assert json.loads(undrained.stdout)["status"] == "online"
    assert cluster.wait(job_id)["status"] == "succeeded"


def test_a_missing_service_exits_with_3_and_says_how_to_start_one():
    result = call("jobs", "--url", f"http://127.0.0.1:{unused_port()}", expect=3)
    assert re.fullmatch(r"Error: .*`trainport up`.*\n", result.stderr)
