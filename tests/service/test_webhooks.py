"""Webhooks from a real service to a receiver on loopback."""

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.cli.commands import call
from tests.service.bench import Bench
from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, started
from tests.support.receiver import Receiver
from trainport_service import queue
from trainport_service.webhooks import deliveries
from trainport_service.webhooks.call import Miss
from trainport_service.webhooks.sender import MAX_CALLS, MAX_CALLS_PER_TARGET


@pytest.fixture(scope="module")
def proxy():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory, proxy):
    env = {"http_proxy": proxy.url, "all_proxy": proxy.url, "no_proxy": ""}
    folder = tmp_path_factory.mktemp("webhooks")
    with Service(folder, env=env, allow_webhooks_to="127.0.0.1", lease_seconds=600) as running:
        yield running


def end_one(service, url):
    job_id = service.submit(TINY_JOB | {"webhook": url})
    service.order("cancel", job_id)
    return job_id


def deliveries_of(service, job_id):
    return service.get(f"/v1/jobs/{job_id}/webhooks")["data"]


def settled(service, job_id):
    wait_until(lambda: deliveries_of(service, job_id)[-1]["status"] != "pending", "the webhook")
    return deliveries_of(service, job_id)[-1]


def test_the_commands_show_deliveries_and_the_secret_that_signs_them(service):
    def webhooks(*words):
        return call("webhooks", *words, env={"TRAINPORT_URL": service.url}).stdout.strip()

    before, rotated = webhooks("secret"), webhooks("rotate")
    assert before != rotated == webhooks("secret")
    with Receiver() as receiver:
        delivery = settled(service, job_id := end_one(service, receiver.url))
    (sent,) = receiver.calls
    assert Webhook(rotated).verify(sent.body, sent.headers)["type"] == "job.cancelled"
    row = webhooks("deliveries", job_id).splitlines()[1].split()
    assert (row[0], row[-2:]) == (delivery["id"], ["delivered", "1"])


def test_each_end_is_sent_signed_and_past_any_proxy(service, proxy):
    verifier = Webhook(service.get("/v1/webhook-secret")["secret"])
    worker = service.fake()
    with Receiver() as receiver:
        job_id = service.submit(TINY_JOB | {"webhook": f"{receiver.url}/in?a=1", "name": "größe"})
        worker.exit(worker.take(), "crashed")
        worker.exit(worker.take(), "failed", "diverged")
        settled(service, job_id)
        service.order("resume", job_id)
        assignment = worker.take()
        worker.report(assignment, started(), epoch(1, val_loss=0.5))
        worker.exit(assignment)
        assert settled(service, job_id)["status"] == "delivered"
    first, second = (verifier.verify(call.body, call.headers) for call in receiver.calls)
    assert (first["type"], first["data"]["error"]["code"]) == ("job.failed", "diverged")
    assert (second["type"], second["data"]["best"]["val_loss"]) == ("job.succeeded", 0.5)
    assert (second["data"]["id"], second["data"]["name"]) == (job_id, "größe")
    assert [(call.path, call.headers["webhook-id"]) for call in receiver.calls] == [
        ("/in?a=1", delivery["id"]) for delivery in deliveries_of(service, job_id)
    ]
    assert proxy.calls == []


def test_after_a_rotation_only_the_last_two_secrets_verify(service):
    secrets = [service.get("/v1/webhook-secret")["secret"]]
    secrets += [service.call("POST", "/v1/webhook-secret/rotate").json()["secret"] for _ in "12"]
    assert service.get("/v1/webhook-secret")["secret"] == secrets[2]
    with Receiver() as receiver:
        settled(service, end_one(service, receiver.url))
    (call,) = receiver.calls
    for secret in secrets[1:]:
        assert Webhook(secret).verify(call.body, call.headers)["type"] == "job.cancelled"
    with pytest.raises(WebhookVerificationError):
        Webhook(secrets[0]).verify(call.body, call.headers)


def test_a_call_is_tried_again_after_the_service_was_killed(service):
    with Receiver(status=500) as receiver:
        job_id = end_one(service, receiver.url)
        wait_until(lambda: deliveries_of(service, job_id)[0]["tries"], "the first try")
        assert "500" in deliveries_of(service, job_id)[0]["last_error"]
        service.service.kill()
        receiver.status = 204
        service.start_service()
        assert settled(service, job_id)["status"] == "delivered"
    assert len(receiver.calls) > 1
    assert len({(call.headers["webhook-id"], call.body) for call in receiver.calls}) == 1


def test_a_target_that_hangs_holds_up_no_other(service):
    with Receiver(hangs=True) as slow, Receiver() as quick:
        stuck = [end_one(service, slow.url) for _ in range(MAX_CALLS + 1)]
        assert settled(service, end_one(service, quick.url))["status"] == "delivered"
        assert deliveries_of(service, stuck[-1])[0]["tries"] == 0
        assert len(slow.calls) == MAX_CALLS_PER_TARGET
        assert service.call("POST", "/v1/prune", json={"older_than_seconds": 0}).json()["jobs"] == 1


def test_a_target_that_is_gone_is_given_up_with_a_warning(service):
    with Receiver(status=410) as receiver:
        job_id = end_one(service, receiver.url)
        assert (settled(service, job_id)["status"], len(receiver.calls)) == ("failed", 1)
    assert [warning["code"] for warning in service.job(job_id)["warnings"]] == ["webhook_failed"]


def test_an_address_that_is_not_allowed_is_refused_at_submit(service, refused):
    job = TINY_JOB | {"webhook": "http://127.0.0.2/"}
    problem = refused(service.http.post("/v1/jobs", json=job), 422, "invalid_request")
    assert "--allow-webhooks-to" in problem["errors"][0]["message"]


def test_tries_back_off_for_a_day_and_then_end(tmp_path):
    with Bench(tmp_path) as bench:
        job_id = bench.submit(webhook="https://receiver.test/")
        bench.store.write(queue.cancel, job_id)
        pauses = []
        while (delivery := bench.store.read(deliveries.of_job, job_id, 0, 1)[0]).next_try_at:
            pauses.append((delivery.next_try_at - bench.clock.now()).total_seconds())
            bench.store.write(deliveries.conclude, delivery.id, Miss("It is down."))
        assert (delivery.status, delivery.tries, pauses) == ("failed", 10, sorted(pauses))
        assert 20 < sum(pauses) / 3600 < 28
        assert "It is down." in bench.job(job_id).warnings[0].message
