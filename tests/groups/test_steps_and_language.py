"""What `max_steps`, validations inside epochs and language models do to groups and to the queue."""

import pytest

from tests.groups.scripted import JOB, post, statuses, sweep_of
from tests.support.fake_worker import epoch, point, progressed, started

STEPPED = {name: value for name, value in JOB.items() if name != "epochs"} | {"max_steps": 50}


@pytest.fixture
def language_job(service):
    rows = b"".join(b"Say number %d please,It is number %d\n" % (n, n) for n in range(60))
    dataset = service.dataset(b"ask,answer\n" + rows, filename="pairs.csv")
    return {
        "model": {"name": "huggingface", "repo": "some/model", "lora": True},
        "dataset": {"id": dataset, "prompt": "ask", "completion": "answer"},
    }


@pytest.fixture
def fault(service, refused):
    def field_at_fault(kind, body):
        reply = service.http.post(f"/v1/{kind}s", json=body)
        return refused(reply, 422, "invalid_request")["errors"][0]["field"]

    return field_at_fault


def test_what_needs_a_count_of_epochs_refuses_max_steps(fault):
    assert fault("comparison", {"job": STEPPED}) == "job.max_steps"
    assert fault("sweep", sweep_of([1, 2], job=STEPPED, halving=True)) == "halving.min_epochs"


def test_a_sweep_counts_the_true_epochs_and_the_validations_inside_them(service):
    worker = service.fake(devices=1)
    job, halving = STEPPED | {"validate_every_steps": 10}, {"min_epochs": 1, "factor": 2}
    path = post(service, "sweep", sweep_of([1, 2], job=job, halving=halving, max_parallel=1))
    for inside, at_end in ((5, 3), (1, 4)):
        assignment = worker.take()
        worker.report(assignment, started(), point(10, 1, inside), epoch(1, 1, at_end))
        worker.report(assignment, progressed(1, 30, epochs=2, steps=50))
        worker.exit(assignment, "stopped")
    promoted = worker.take()
    worker.report(promoted, started(1, 30), epoch(2, 1, 2), progressed(2, 50, epochs=2, steps=50))
    worker.exit(promoted)

    sweep = service.get(path)
    assert statuses(sweep) == ["halved", "succeeded"]
    assert (sweep["best"]["value"], sweep["best"]["best_epoch"]) == (1, 1)
    assert (sweep["epochs_trained"], sweep["epochs_in_full"]) == (3, 4)


def test_language_models_are_compared_without_dp_and_swept_by_loss(service, language_job, fault):
    comparison = service.get(post(service, "comparison", {"job": language_job}))
    assert [each["parallel"]["strategy"] for each in comparison["results"]] == ["single", "ddp"]
    asked = {"job": language_job, "variants": ["single", "dp"]}
    assert fault("comparison", asked) == "variants.1.strategy"

    asked = {"job": language_job, "parameters": {"model.lora.rank": [4, 8]}}
    trials = service.get(post(service, "sweep", asked))["trials"]
    specs = [service.job(trial["job_id"])["spec"] for trial in trials]
    assert [spec["model"]["lora"]["rank"] for spec in specs] == [4, 8]
    assert fault("sweep", asked | {"metric": "val_accuracy"}) == "metric"


def test_a_language_job_is_told_what_else_would_save_memory(service, language_job):
    worker = service.fake(extras=["huggingface", "llm"])
    job_id = service.submit(language_job | {"batch_size": 2})
    for size in (2, 1, 1):
        assignment = worker.take()
        assert assignment.spec.micro_batch_size == size
        worker.exit(assignment, "out_of_memory")
    message = service.job(job_id)["error"]["message"]
    assert "a lower dataset.max_length, model.quantize, a smaller model" in message

    service.order("resume", job_id)
    worker.exit(worker.take(), "failed", "invalid_data")
    job = service.job(job_id)
    assert (job["status"], job["error"]["code"], job["attempt"]) == ("failed", "invalid_data", 4)
