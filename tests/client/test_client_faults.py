"""The client against a real service, through a go-between that spoils some of the replies."""

import json
import uuid
from contextlib import contextmanager

import pytest

from tests.client.stand_ins import serving, unused_port
from tests.service.samples import TABLE
from tests.support.cluster import TINY_JOB
from trainport import Client, ServiceUnreachable, TrainportError


@contextmanager
def meddling(cluster, route, spoil, times=1, **options):
    """A client whose first requests that contain `route` are answered by `spoil`."""
    spoilt = []

    def answer(exchange):
        status, content = exchange.ask(cluster.url)
        if route in f"{exchange.command} {exchange.path}" and len(spoilt) < times:
            spoilt.append(exchange.path)
            spoil(exchange, content)
        else:
            exchange.reply(status, content)

    with serving(answer) as server, Client(server.url, **options) as client:
        yield client
    assert spoilt


def lose(exchange, content):
    pass


def bad_gateway(exchange, content):
    exchange.reply(502, b"<html>Bad Gateway</html>")


def cut(exchange, content):
    exchange.reply(200, content, cut_at=len(content) // 2)


def close_early(exchange, content):
    exchange.reply(200, content[: len(content) // 2])


@pytest.mark.parametrize("spoil", [lose, bad_gateway, cut])
def test_a_submit_whose_reply_is_lost_queues_one_job(cluster, spoil):
    tag = uuid.uuid4().hex
    with meddling(cluster, "POST", spoil) as client:
        job = client.submit(TINY_JOB | {"tags": [tag]})
        client.wait(job.id)
        assert [listed.id for listed in client.jobs(tag=tag)] == [job.id]


@pytest.mark.parametrize("kind", ["dataset", "file"])
def test_an_upload_whose_reply_is_lost_is_made_once(cluster, tmp_path, kind):
    path = tmp_path / uuid.uuid4().hex
    path.write_bytes(TABLE)
    with meddling(cluster, "POST", lose) as client:
        made = getattr(client, f"upload_{kind}")(path)
        assert [each for each in getattr(client, f"{kind}s")() if each.name == path.name] == [made]


def test_a_callers_own_key_makes_repeated_submits_one_job(client):
    key = uuid.uuid4().hex
    first, second = (client.submit(TINY_JOB, idempotency_key=key) for _ in range(2))
    assert client.wait(first.id).id == second.id


def test_a_delete_whose_reply_is_lost_succeeds(cluster):
    job_id = cluster.run(TINY_JOB)["id"]
    with meddling(cluster, "DELETE", lose) as client:
        client.delete(job_id)
    assert cluster.http.get(f"/v1/jobs/{job_id}").status_code == 404


@pytest.mark.parametrize("spoil", [lose, bad_gateway, cut, close_early])
def test_a_stream_that_breaks_has_no_gap_and_no_repeat(cluster, finished, spoil):
    with meddling(cluster, "/stream", spoil, times=2) as client:
        ids = [event.id for event in client.stream(finished)]
    assert ids == [event["id"] for event in cluster.events(finished)]


@pytest.mark.parametrize("spoil", [cut, close_early])
def test_a_followed_log_that_breaks_has_no_gap_and_no_repeat(cluster, finished, spoil):
    with meddling(cluster, "/logs", spoil) as client:
        assert "".join(client.follow_logs(finished)) == cluster.logs(finished) != ""


def as_stream(events):
    messages = (f": ping\r\n\r\ndata: {json.dumps(e, ensure_ascii=False)}\r\n\r\n" for e in events)
    return lambda exchange, _: exchange.reply(200, "".join(messages).encode())


def test_a_stream_skips_types_that_it_does_not_know_and_keeps_text_whole(cluster, finished):
    events = cluster.events(finished)
    events[0] |= {"type": "warning", "data": {"code": "odd", "message": "a\u2028b\x85c"}}
    events[1] |= {"type": "telemetry"}
    with meddling(cluster, "/stream", as_stream(events)) as client:
        received = list(client.stream(finished))
    assert [event.id for event in received] == [1, *range(3, len(events) + 1)]
    assert received[0].data.message == "a\u2028b\x85c"


def test_an_epoch_that_cannot_be_read_is_not_skipped(cluster, finished):
    broken = cluster.events(finished)[0] | {"type": "epoch"}
    with (
        meddling(cluster, "/stream", as_stream([broken])) as client,
        pytest.raises(TrainportError, match="cannot read"),
    ):
        list(client.stream(finished))


def test_a_stream_gives_up_on_a_service_that_stays_away(cluster, finished):
    with (
        meddling(cluster, "/stream", lose, times=1000, reconnect_seconds=0.2) as client,
        pytest.raises(ServiceUnreachable, match="stopped answering"),
    ):
        list(client.stream(finished))


def test_a_download_that_is_cut_starts_again(cluster, finished, tmp_path):
    with meddling(cluster, "/artifacts/", cut) as client:
        path = client.download(finished, to=tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == cluster.artifact(finished, path.name)


def test_a_damaged_download_leaves_the_old_file_and_nothing_else(cluster, finished, tmp_path):
    old = tmp_path / "model.safetensors"
    old.write_bytes(b"old")
    with (
        meddling(cluster, "/artifacts/", close_early) as client,
        pytest.raises(TrainportError, match="damaged"),
    ):
        client.download(finished, to=tmp_path)
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_bytes() == b"old"


def test_a_file_of_certificates_that_is_not_there_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(TrainportError, match=r"SSL_CERT_FILE.*absent\.pem"):
        Client("https://127.0.0.1:1")


def test_an_address_where_nothing_listens_fails_without_retrying():
    with (
        Client(f"http://127.0.0.1:{unused_port()}", reconnect_seconds=10**6) as client,
        pytest.raises(ServiceUnreachable, match="trainport up"),
    ):
        client.wait("job_1")


@pytest.mark.parametrize("status", [200, 404, 500])
def test_another_kind_of_server_is_named_as_such(status):
    with (
        serving(lambda exchange: exchange.reply(status, b"<html></html>")) as server,
        Client(server.url) as client,
        pytest.raises(TrainportError, match="address of a Trainport service"),
    ):
        client.health()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_traffic_never_takes_the_environments_proxy(cluster, monkeypatch, host):
    with serving(lambda exchange: exchange.reply(403, b"")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with Client(cluster.url.replace("127.0.0.1", host)) as client:
            assert client.health().status == "ok"
    assert proxy.requests == []
