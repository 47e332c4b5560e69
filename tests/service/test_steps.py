"""The curve by step, on SQLite and on PostgreSQL."""

import csv
import math
import random

import pytest

from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch, point, started
from trainport import Client


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared_service(request, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("steps"), {}
    if request.param == "postgres":
        settings["database_url"] = request.getfixturevalue("postgres").url_for(folder)
    with Service(folder, lease_seconds=600, **settings) as running:
        yield running


@pytest.fixture
def run(service):
    worker = service.fake()
    service.submit(TINY_JOB)
    return worker, worker.take()


@pytest.fixture
def curve(service, run):
    with Client(service.url) as client:
        yield lambda **options: client.steps(run[1].job_id, **options)


def send(run, points):
    worker, assignment = run
    for start in range(0, len(points), 500):
        worker.report(assignment, *points[start : start + 500])


def test_the_curve_comes_in_pages_and_as_csv(service, run, curve, refused):
    path = f"/v1/jobs/{run[1].job_id}/steps"
    assert service.get(path) == service.get(path, points=5) == {"data": [], "has_more": False}
    points = [point(step, 1 / step) for step in range(1, 1500)]
    points.append(point(2**40, None, 0.25, epoch=2, **{"=val_mae": 3}))
    send(run, points)

    assert [each.model_dump() for each in curve()] == [each["point"] for each in points]
    page = service.get(path, after=7, limit=2)
    assert page == {"data": [each["point"] for each in points[7:9]], "has_more": True}
    assert [each.step for each in curve(points=5)] == [1, 1499, 2**40]

    def table(**params):
        reply = service.call("GET", path, params={"format": "csv"} | params)
        return list(csv.reader(reply.text.splitlines()))

    header, *rows = table(after=1)
    assert header == ["step", "epoch", "loss", "lr", "grad_norm", "val_loss", "'=val_mae"]
    assert rows[0] == ["2", "1", "0.5", "0.01", "0.5", "", ""]
    assert (len(rows), rows[-1]) == (1499, [str(2**40), "2", "", "0.01", "0.5", "0.25", "3.0"])
    assert (len(table(limit=3)), len(table(points=2))) == (4, 3)

    for params in ({"points": 1}, {"points": 10_001}, {"points": 5, "limit": 5}):
        refused(service.http.get(path, params=params), 422, "invalid_request")
    refused(service.http.get("/v1/jobs/job_none/steps?points=5"), 404, "not_found")


def test_thinning_keeps_the_ends_the_spikes_and_the_validations(run, curve):
    rng = random.Random()
    steps = range(3, 6003, 3)
    high, low, not_finite, steep = (rng.choice(steps[n * 500 + 100 :][:300]) for n in range(4))
    validated = steps[25::50]
    best = rng.choice(validated)
    # The loss falls so steeply that a late spike is lower than all of the early curve.
    losses = {step: 100 * math.exp(-step / 1000) * rng.uniform(1, 1.1) for step in steps}
    losses |= {high: losses[high] * 3, low: losses[low] / 3, not_finite: None}
    val_losses = {step: 1 if step == best else rng.uniform(2, 3) for step in validated}
    send(
        run,
        [
            point(step, loss, val_losses.get(step), grad_norm=9 if step == steep else 1)
            for step, loss in losses.items()
        ],
    )

    def kept(most, after=0):
        found = curve(points=most, after=after)
        assert all(each.loss == losses[each.step] for each in found)
        numbers = [each.step for each in found]
        assert numbers == sorted(set(numbers))
        assert (numbers[0], numbers[-1]) == (after + 3, steps[-1])
        assert most / 2 <= len(numbers) <= most
        return set(numbers)

    assert kept(100) >= {high, low, not_finite, steep, *validated}
    assert kept(60) >= {high, low, not_finite, steep, best}
    assert kept(50, after=3000) >= {not_finite, steep}
    assert kept(4) >= {not_finite, best}
    assert kept(len(steps)) == set(steps)
    for most in (2, 3, 5, len(steps) - 1):
        kept(most)


def test_each_step_counts_once_and_the_best_follows(service, run, curve):
    worker, first = run

    def best_step():
        found = service.job(first.job_id)["best_step"]
        return found and (found["step"], found["val_loss"])

    worker.report(first, started(), point(1), point(2, 9))
    assert best_step() is None
    worker.report(first, point(2, 8), point(2, 7, 3), point(3, 1, 3), point(4, 1, 2), point(5))
    assert [each.loss for each in curve()] == [1, 7, 1, 1, 1]
    assert best_step() == (4, 2)
    worker.exit(first, "crashed")

    second = worker.take()
    worker.report(second, started(0, step=3))
    assert ([each.step for each in curve()], best_step()) == ([1, 2, 3], (2, 3))
    worker.report(second, point(4, 1, 0), started(0, step=3), point(2), point(6, 1, 4))
    assert ([each.step for each in curve()], best_step()) == ([1, 2, 3, 6], (3, 3))
    worker.report(second, epoch(1, 1, 3))
    assert best_step() == (3, 3)
    worker.report(second, epoch(2, 1, 2.5))
    assert best_step() is None
