"""What the service makes of a comparison, with scripted workers."""

import pytest

from tests.groups.scripted import post, statuses
from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch, started


def timed(number, speed, loss=1.0, exchange_share=None):
    report = epoch(number, loss)
    report["epoch"] |= {"samples_per_second": speed, "exchange_share": exchange_share}
    return report


def run_at(worker, speed, **measures):
    """Its first epoch is far slower."""
    assignment = worker.take()
    warm = [timed(number, speed, **measures) for number in (2, 3)]
    worker.report(assignment, started(), timed(1, 1), *warm)
    worker.exit(assignment)
    return assignment


def test_the_figures_leave_out_the_warm_up_and_name_the_fastest(service):
    service.fake("small", devices=2)
    worker = service.fake("large", devices=4)
    path = post(service, "comparison", {"job": TINY_JOB})
    ran = [
        run_at(worker, 100),
        run_at(worker, 200),
        run_at(worker, 300, loss=1.25, exchange_share=0.2),
    ]

    assert [(each.strategy, len(each.devices)) for each in ran] == [
        ("single", 1),
        ("dp", 4),
        ("ddp", 4),
    ]
    assert len({(each.spec.seed, each.spec.micro_batch_size) for each in ran}) == 1
    comparison = service.get(path)
    names = "samples_per_second", "speedup", "efficiency", "exchange_share", "max_loss_gap"
    figures = [comparison["results"][2][name] for name in names]
    assert figures == pytest.approx([300, 3, 0.75, 0.2, 0.25])
    assert comparison["recommendation"].startswith("Use ddp on 4 devices, at 3.00x")
    assert "differs by up to 0.25" in comparison["recommendation"]


@pytest.mark.parametrize(
    ("devices", "speed", "verdict"),
    [
        (2, 80, "more devices were slower"),
        (2, 102, "more devices were hardly faster"),
        (1, 120, "every variant had 1 device"),
    ],
)
def test_it_says_when_more_devices_did_not_pay(service, devices, speed, verdict):
    worker = service.fake(devices=devices)
    path = post(service, "comparison", {"job": TINY_JOB | {"deterministic": True}})
    run_at(worker, 100)
    assert run_at(worker, speed).strategy == "ddp"
    recommendation = service.get(path)["recommendation"]
    assert recommendation.startswith("Use single")
    assert verdict in recommendation


@pytest.mark.parametrize(("speed", "is_doubted"), [(210, False), (377, True)])
def test_scaling_far_past_perfect_is_doubted(service, speed, is_doubted):
    worker = service.fake(devices=2)
    path = post(service, "comparison", {"job": TINY_JOB, "variants": ["single", "ddp"]})
    run_at(worker, 100)
    run_at(worker, speed)
    assert ("timing is doubtful" in service.get(path)["recommendation"]) == is_doubted


def test_a_variant_waits_for_an_idle_worker_and_then_has_it_to_itself(service):
    worker = service.fake(devices=3)
    service.submit(TINY_JOB)
    earlier = worker.take()
    path = post(service, "comparison", {"job": TINY_JOB, "variants": ["single", "ddp"]})
    assert "to be idle" in service.get(path)["status_reason"]
    later = service.submit(TINY_JOB)
    assert worker.sync().run == []

    worker.exit(earlier)
    assert statuses(service.get(path)) == ["running", "waiting"]
    latest = service.submit(TINY_JOB)
    assert len(run_at(worker, 100).devices) == 1
    assert len(run_at(worker, 100).devices) == 3
    assert {each.job_id for each in worker.sync().run} == {later, latest}


def test_an_urgent_job_displaces_a_variant_whose_next_attempt_warms_up_anew(service):
    worker = service.fake(devices=2)
    path = post(service, "comparison", {"job": TINY_JOB | {"epochs": 4}})
    variant = worker.take()
    worker.report(variant, started(), timed(1, 1), timed(2, 100))
    service.submit(TINY_JOB | {"priority": 1})
    reply = worker.sync()
    assert (reply.stop, reply.run) == ([variant.id], [])
    worker.exit(variant, "stopped")
    worker.exit(worker.take())
    variant = worker.take()
    worker.report(variant, started(2), timed(3, 1), timed(4, 100))
    worker.exit(variant)
    assert service.get(path)["results"][0]["samples_per_second"] == 100


def test_a_failed_variant_is_named_and_the_others_still_count(service):
    path = post(service, "comparison", {"job": TINY_JOB})
    assert "worker" in service.get(path)["status_reason"]
    worker = service.fake(online=False)
    run_at(worker, 100)
    worker.exit(worker.take(), "failed")
    run_at(worker, 150)
    comparison = service.get(path)
    assert statuses(comparison) == ["succeeded", "failed", "succeeded"]
    assert comparison["recommendation"].endswith("no figures: dp on 2 devices.")


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"job": TINY_JOB | {"epochs": 1}}, "job.epochs"),
        ({"variants": ["single"]}, "variants"),
        ({"variants": ["ddp", {"strategy": "single", "devices": 2}]}, "variants.1.strategy"),
        ({"variants": [{"workers": ["a"]}, {"workers": ["b"]}]}, "variants.1.workers"),
    ],
)
def test_a_bad_comparison_is_refused_with_its_field(service, refused, changes, field):
    reply = service.http.post("/v1/comparisons", json={"job": TINY_JOB} | changes)
    assert [error["field"] for error in refused(reply, 422, "invalid_request")["errors"]] == [field]
