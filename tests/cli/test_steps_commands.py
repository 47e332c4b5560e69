"""What the commands show of a run by its steps, with a scripted worker."""

import json
import re
from functools import partial

import pytest

from tests.cli.commands import call, started
from tests.service.conftest import service, shared_service  # noqa: F401
from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch, point, progressed

TERMINAL = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}
JOB = TINY_JOB | {
    "dataset": {"name": "synthetic", "validation": 0.2},
    "max_steps": 30,
    "validate_every_steps": 10,
}


@pytest.fixture
def run(service):  # noqa: F811
    worker = service.fake()
    service.submit(JOB)
    return service.url, worker, worker.take()


def at_step(step, loss):
    return progressed(1, step, epochs=1, steps=30, loss=loss, tokens_per_second=1234.5)


def test_one_long_epoch_is_shown_as_it_goes(run, tmp_path):
    url, worker, assignment = run
    job_id, trainport = assignment.job_id, partial(call, env={"TRAINPORT_URL": url})
    with started("watch", job_id, "--url", url, log=tmp_path / "log") as watch:
        worker.report(assignment, point(5, 3), at_step(5, 3), point(6, 9), at_step(6, 9))
        watch.says("step 5/30: loss 3.0000, 1,234 tokens/s")
        with started("watch", job_id, "--url", url, log=tmp_path / "screen", env=TERMINAL) as other:
            other.says("epoch 1/1, step 6/30: loss 9.0000, 1,234 tokens/s")
        assert re.search(r"step 6, loss 9\.0000", trainport("status", job_id).stdout)
        worker.report(assignment, point(10, 2, 0.5, val_perplexity=1.5), at_step(11, 2))
        watch.says("step 10: val_loss 0.5000, val_perplexity 1.5000")
        worker.report(assignment, point(20, 2, 0.75), point(30, 1, 0.875), epoch(1, 2, 0.875))
        worker.report(assignment, at_step(30, 1))
        worker.exit(assignment)
        assert watch.wait() == 0
        shown = watch.says("Best: epoch 1, step 10, val_loss 0.5000")
    assert re.findall(r"(?m)^step (\d+): ", shown) == ["10", "20"]
    assert "step 6/" not in shown
    assert re.search("best +epoch 1, step 10,", trainport("status", job_id).stdout)

    table = trainport("steps", job_id, "--points", 3).stdout.splitlines()
    assert [line.split()[0] for line in table] == ["step", "5", "6", "30"]
    later = json.loads(trainport("steps", job_id, "--points", 0, "--after", 6, "--json").stdout)
    assert [each["step"] for each in later] == [10, 20, 30]

    assert "give --max-steps" in trainport("resume", job_id).stderr
    trainport("resume", job_id, "--max-steps", 40)
    assert worker.take().spec.max_steps == 40
