"""Mistakes in a user's code are found early, and told in the user's own terms."""

import os

import pytest
import torch.nn.functional as F
from torch import nn

from tests.support.cluster import ENDLESS_JOB, Cluster, on, ranks_of, wait_until
from tests.support.own_code import line_of, own
from tests.support.uploads import zipped
from trainport.protocol import MAX_LOG_BYTES_PER_RANK

ROWS = {"name": "synthetic", "samples": 40, "features": 6, "classes": 3}
IMAGES = {"name": "fashion_mnist", "image_size": 32}


class Tutorial(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 128, 3)
        self.fc, self.width = nn.Linear(width, 10), width

    def forward(self, x):
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        x = x.view(-1, self.width)
        return self.fc(x)


class Net(nn.Module):
    def __init__(self, inputs=6, outputs=3, act="pass", after=0):
        super().__init__()
        self.fc, self.act, self.calls = nn.Linear(inputs, outputs), act, -after

    def forward(self, x):
        self.calls += 1
        if self.calls == 1:
            exec(self.act)
        return self.fc(x).detach() if self.act == "'detach'" else self.fc(x)


class Rows:
    def __init__(self, row):
        self.row = row

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return eval(self.row)


def mean_loss(outputs, targets):
    return F.cross_entropy(outputs, targets)


def dry_run(cluster, **spec):
    return cluster.http.post("/v1/jobs?dry_run=true", json={"dataset": ROWS} | spec)


def test_a_dry_run_reports_parameters_and_shapes_and_queues_nothing(cluster):
    jobs = cluster.call("GET", "/v1/jobs?limit=1").json()
    reply = dry_run(cluster, model={"code": own(Net)["code"]})
    assert reply.json()["check"] == {
        "parameters": 21,
        "trainable_parameters": 21,
        "input_shapes": [[5, 6]],
        "output_shapes": [[5, 3]],
    }
    assert cluster.call("GET", "/v1/jobs?limit=1").json() == jobs


@pytest.mark.parametrize("width", [128 * 10 * 10, 128 * 14 * 14], ids=["raises", "passes"])
def test_a_wrong_view_is_named_with_its_line_and_both_shapes(cluster, width):
    model = own(Tutorial, width=width)
    problem = dry_run(cluster, model=model, dataset=IMAGES, batch_size=25).json()
    assert (problem["status"], problem["code"]) == (422, "invalid_model")
    assert f"model.py, line {line_of(model, 'x.view')} " in problem["detail"]
    assert f"got the shape (5, 128, 28, 28) and wanted (-1, {width})" in problem["detail"]


MISTAKES = {
    "width": ({"model": own(Net, inputs=7)}, "got the shape (5, 6) and wanted (5, 7)"),
    "classes": ({"model": own(Net, outputs=10)}, "(5, 10), where cross_entropy wanted (5, 3)"),
    "syntax": ({"model": {"code": "import torch\nclass Net(:\n"}}, "model.py, line 2 "),
    "import": ({"model": {"code": "import nowhere_at_all"}}, "No module named 'nowhere_at_all'"),
    "name": ({"model": own(Net) | {"class": "net"}}, "Did you mean 'Net'?"),
    "which": ({"model": {"code": own(Net, Tutorial)["code"]}}, "Tutorial, Net"),
    "args": ({"model": own(Net, depth=2)}, "'depth'. Fix model.args"),
    "no gradient": ({"model": own(Net, act="'detach'")}, "No gradient"),
    "exit": ({"model": own(Net, act="sys.exit(0)")}, "sys.exit(0)"),
    "mean loss": ({"loss": own(mean_loss)}, "one value for each row"),
    "no pair": ({"dataset": own(Rows, row="1, 2, 3")}, "Yield a pair"),
    "label": ({"dataset": own(Rows, row="[1.0], 'cat'")}, "y is of the type str"),
    "ragged": ({"dataset": own(Rows, row="[1.0] * (1 + index), 0")}, "collate_fn"),
    "row": ({"dataset": own(Rows, row="{}[index]")}, "dataset.py, line 15 "),
    "flat images": ({"dataset": own(Rows, row="[1.0], 0"), "model": "resnet18"}, "square images"),
    "broadcast": (
        {"dataset": own(Rows, row="[0.0] * 6, 0.5"), "model": own(Net)},
        "(5, 3), where mse wanted (5,)",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_dry_run_names_the_mistake(cluster, name):
    spec, words = MISTAKES[name]
    problem = dry_run(cluster, **spec).json()
    assert problem["code"] in ("invalid_model", "user_code"), problem
    assert words in problem["detail"]
    assert str(cluster.folder) not in problem["detail"]


@pytest.mark.parametrize(
    ("model", "field"),
    [
        ("custom", "model.code"),
        ({"bundle": "file_" + 20 * "0", "class": "a:Net"}, "model.bundle"),
        ({"code": "x", "class": "a.b"}, "model.class"),
        ({"name": "mlp", "code": "x"}, "model.code"),
        ({"code": "x", "hidden": [3]}, "model.hidden"),
    ],
)
def test_a_part_that_is_put_wrongly_is_refused_at_submit(cluster, model, field):
    problem = cluster.http.post("/v1/jobs", json={"dataset": ROWS, "model": model}).json()
    assert [error["field"] for error in problem["errors"]] == [field]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"class Net: pass", "not a whole zip or tar"),
        (zipped({"../outside.py": b""}), "leads out of it"),
        (zipped({"nets.py": b""}), "Did you mean 'nets'?"),
    ],
    ids=["no archive", "escape", "no module"],
)
def test_a_bad_bundle(cluster, content, words):
    bundle = cluster.call("POST", "/v1/files", files={"file": ("a", content)}).json()["id"]
    assert words in dry_run(cluster, model={"bundle": bundle, "class": "net:Net"}).json()["detail"]
    # Not rglob, which raises if the worker removes the errand's folder meanwhile.
    assert not any("outside.py" in names for _, _, names in os.walk(cluster.folder))


def test_a_waiting_job_is_checked_while_every_device_is_busy(cluster):
    blocker = cluster.submit(ENDLESS_JOB | on("dp", 3))
    try:
        sound = cluster.submit({"dataset": ROWS, "model": own(Net), "epochs": 1})
        job = cluster.wait(cluster.submit({"dataset": ROWS, "model": own(Net, inputs=7)}))
        assert (job["status"], job["attempt"]) == ("failed", 0)
        assert job["error"]["code"] == "invalid_model"
        assert job["error"]["traceback"].splitlines()[1].startswith('  File "model.py"')
        assert wait_until(lambda: cluster.job(sound)["check"], "a check")["parameters"] == 21
        assert cluster.job(sound)["status"] == "queued"
    finally:
        cluster.call("POST", f"/v1/jobs/{blocker}/cancel")
    assert cluster.wait(sound)["status"] == "succeeded"


def test_a_job_that_starts_at_once_shows_what_its_ranks_check_found(cluster):
    job = cluster.run({"dataset": ROWS, "model": own(Net), "epochs": 1})
    assert job["check"]["output_shapes"] == [[5, 3]]


def test_with_no_worker_a_dry_run_says_that_the_code_was_not_checked(tmp_path):
    with Cluster(tmp_path, allow_code=True) as alone:
        shown = dry_run(alone, model=own(Net, inputs=7)).json()
    assert shown["check"] is None
    assert [warning["code"] for warning in shown["warnings"]] == ["code_not_checked"]


def misbehaving(act, **spec):
    """The act comes after the check's own two passes."""
    return {"dataset": ROWS, "model": own(Net, act=act, after=3), "batch_size": 4} | spec


@pytest.mark.parametrize("act", ["sys.exit(0)", "1 / 0"])
def test_an_error_in_training_begins_at_the_users_code(cluster, act):
    job = cluster.wait(cluster.submit(misbehaving(act) | on("ddp", 2)))
    assert (job["status"], job["error"]["code"], job["attempt"]) == ("failed", "user_code", 1)
    line = line_of(job["spec"]["model"], "exec(")
    assert job["error"]["traceback"].splitlines()[1].startswith(f'  File "model.py", line {line}')


def test_code_that_exits_without_a_word_has_not_succeeded(cluster):
    assert cluster.wait(cluster.submit(misbehaving("os._exit(0)")))["status"] == "failed"


def test_code_that_ignores_sigterm_is_ended_by_cancel_and_by_the_stall_limit(cluster):
    act = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('asleep'); time.sleep(3600)"
    job_id = cluster.submit({"dataset": ROWS, "model": own(Net, act=act)})
    wait_until(lambda: "asleep" in cluster.logs(job_id), "the sleep")
    cluster.call("POST", f"/v1/jobs/{job_id}/cancel")
    assert cluster.wait(job_id)["status"] == "cancelled"
    job = cluster.wait(cluster.submit(misbehaving(act, stall_seconds=1)))
    assert job["error"]["code"] == "stalled"
    assert ranks_of(cluster.workers[0]) == []


def test_a_flooded_log_is_capped(cluster):
    act = "[os.write(1, b'\\xff' * 9999 + b'\\n') for _ in range(1500)]"
    job = cluster.run(misbehaving(act, epochs=1))
    assert len(cluster.logs(job["id"]).encode()) > MAX_LOG_BYTES_PER_RANK / 2
    assert len(cluster.logs(job["id"]).encode()) <= MAX_LOG_BYTES_PER_RANK


def test_code_runs_in_a_scratch_folder_with_no_credential(cluster):
    act = "print('at', os.getcwd(), dict(os.environ), open('/proc/self/environ').read())"
    job = cluster.run(misbehaving(act, epochs=1))
    log = cluster.logs(job["id"])
    assert f"at {cluster.folder}" in log
    assert "HF_HUB_OFFLINE" in log
    assert "the-operators-token" not in log
    assert "TRAINPORT_" not in log
