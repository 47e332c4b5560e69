"""Large files between the worker's own client and the service's disk, or a real bucket."""

import re
import secrets

import pytest

from tests.storage.rig import API_KEY, LARGE, sha256
from tests.support.cluster import wait_until
from trainport import Client
from trainport.transfers import MAX_FILE_BYTES, MAX_PIECES, PIECE_BYTES
from trainport_worker.agent import transfers
from trainport_worker.agent.replies import ServiceFull, StorageLost

NEAR_THE_END = len(LARGE) - 2**19


def flip(chunk):
    return chunk[:-1] + bytes([chunk[-1] ^ 1])


def test_an_upload_goes_on_where_its_connection_broke(rig):
    rig.begin()
    cut = rig.once_past(NEAR_THE_END, lambda _: rig.proxy.cut())
    rig.send_large()
    assert cut
    if not rig.seaweed:  # To a bucket all three pieces travel at once, and the cut may hit each.
        assert rig.proxy.bytes_passed < len(LARGE) + PIECE_BYTES
    assert rig.has_large()
    assert len(rig.stored()) == 1


def test_an_upload_that_is_damaged_on_its_way_is_sent_again(rig):
    rig.begin()
    damaged = rig.once_past(2**20, flip)
    rig.send_large()
    assert damaged
    if rig.seaweed:
        assert rig.proxy.bytes_passed < len(LARGE) + PIECE_BYTES + 2**20
    assert rig.has_large()


def test_a_file_whose_last_reply_is_lost_is_not_sent_again(rig):
    rig.begin()
    lost = rig.service_proxy.replies_lost

    def watch(chunk):
        if b"&upload=" in chunk and rig.service_proxy.replies_lost == lost:
            rig.service_proxy.lose_replies(1)
        return chunk

    rig.service_proxy.watch = watch
    rig.send_large()
    assert rig.service_proxy.replies_lost == lost + 1
    assert rig.proxy.bytes_passed < len(LARGE) + 2**20
    assert rig.has_large()


def test_an_upload_outlasts_a_crash_of_the_service_which_sweeps_up_the_pieces(rig):
    rig.begin()

    def crash(_):
        rig.service.service.kill()
        rig.service.start_service()

    crashed = rig.once_past(PIECE_BYTES + 2**20, crash)
    rig.send_large()
    assert crashed
    assert rig.has_large()
    wait_until(lambda: len(rig.stored()) == 1, "the sweep")


def test_pieces_go_when_their_attempt_ends(rig):
    rig.begin()
    asked = {"size_bytes": len(LARGE)}
    rig.worker.http.put(f"{rig.url}/uploads/{secrets.token_hex(16)}", json=asked).raise_for_status()
    assert rig.stored()
    rig.worker.exit(rig.assignment, "failed")
    wait_until(lambda: not rig.stored(), "their removal")


def test_a_file_with_pieces_missing_is_not_recorded(rig):
    rig.begin()
    key = secrets.token_hex(16)
    rig.worker.http.put(f"{rig.url}/uploads/{key}", json={"size_bytes": 5}).raise_for_status()
    reply = rig.worker.put_artifact(rig.assignment, "none", b"", upload=key)
    assert (reply.status_code, reply.json()["code"]) == (410, "upload_lost")
    assert rig.service.get(f"/v1/jobs/{rig.job_id}/artifacts")["data"] == []


def test_a_download_goes_on_where_its_connection_broke(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "_RANGE_BYTES", 5 * 2**20)
    rig.begin()
    part, before = rig.large_checkpoint(), rig.proxy.bytes_passed
    cut = rig.once_past(len(LARGE) // 2, lambda _: rig.proxy.cut())
    assert rig.as_worker("download", part, tmp_path / "part")
    assert cut
    assert (tmp_path / "part").read_bytes() == LARGE
    assert rig.proxy.bytes_passed - before < 1.4 * len(LARGE)


def test_a_file_that_is_damaged_short_or_gone_is_not_waited_for(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "_RANGE_BYTES", PIECE_BYTES)
    rig.begin()
    part = rig.large_checkpoint()
    for content in (flip(LARGE), LARGE[:100], b"", None):
        rig.overwrite_only_file(content)
        assert not rig.as_worker("download", part, tmp_path / "part")


def test_users_get_ranges_from_the_service_itself_and_the_client_resumes(rig, tmp_path):
    rig.begin()
    rig.send_large()
    path = f"/v1/jobs/{rig.job_id}/artifacts/large"

    def get(wanted, **headers):
        reply = rig.service.http.get(path, headers={"Range": wanted} | headers)
        return reply.status_code, reply.content

    assert get("bytes=5-9") == (206, LARGE[5:10])
    assert (
        get(f"bytes={NEAR_THE_END}-", **{"If-Range": f'"{sha256(LARGE)}"'})[1] == LARGE[-(2**19) :]
    )
    assert get("bytes=5-", **{"If-Range": '"another"'}) == (200, LARGE)
    assert get(f"bytes={len(LARGE)}-")[0] == 416

    proxy, cuts = rig.service_proxy, []
    proxy.bytes_passed = 0

    def watch(chunk):
        if proxy.bytes_passed > len(LARGE) * 0.8 and not cuts:
            cuts.append(proxy.cut())
        return chunk

    proxy.watch = watch
    with Client(proxy.url) as client:
        assert client.download(rig.job_id, "large", to=tmp_path).read_bytes() == LARGE
    assert cuts
    assert proxy.bytes_passed < 1.4 * len(LARGE)


def test_a_file_that_cannot_fit_is_refused_before_it_is_sent(on_disk, tmp_path):
    on_disk.begin()
    with (tmp_path / "hole").open("wb") as file:
        file.truncate(MAX_FILE_BYTES)
    with pytest.raises(ServiceFull):
        on_disk.as_worker("upload", f"{on_disk.url}/artifacts/huge", tmp_path / "hole")
    assert on_disk.proxy.bytes_passed < 2**20


def test_the_largest_file_fits_the_limits_of_s3(in_bucket):
    in_bucket.begin()
    url, asked = f"{in_bucket.url}/uploads/{'0' * 32}", {"size_bytes": MAX_FILE_BYTES}
    plan = in_bucket.worker.http.put(url, json=asked | {"first": MAX_PIECES - 1}).json()
    assert plan["piece_bytes"] * MAX_PIECES >= MAX_FILE_BYTES
    assert [f"partNumber={MAX_PIECES}" in each for each in plan["urls"]] == [True]


def test_large_files_pass_the_service_by_and_the_bucket_never_sees_the_key(in_bucket, tmp_path):
    rig, leaks = in_bucket, []
    rig.proxy.watch = lambda chunk: leaks.append(API_KEY.encode() in chunk) or chunk
    rig.begin()
    assert rig.as_worker("download", rig.large_checkpoint(), tmp_path / "part")
    assert rig.service_proxy.bytes_passed < 2**16
    assert rig.proxy.bytes_passed > 2 * len(LARGE)
    assert not any(leaks)


def test_urls_that_have_expired_are_renewed(in_bucket, tmp_path):
    rig, outdated = in_bucket, []

    def backdate_first(chunk):
        if b"X-Amz-Date=" not in chunk or outdated:
            return chunk
        outdated.append(True)
        return re.sub(rb"X-Amz-Date=\d{4}", b"X-Amz-Date=2020", chunk)

    rig.service_proxy.watch = backdate_first
    rig.begin()
    part = rig.large_checkpoint()
    assert outdated.pop()
    assert rig.as_worker("download", part, tmp_path / "part")
    assert outdated.pop()


def test_a_bucket_that_goes_away_in_mid_upload_holds_up_nothing_else(in_bucket, monkeypatch):
    rig, told = in_bucket, []
    monkeypatch.setattr(transfers, "WARN_SECONDS", 0)
    done = rig.service.trained(earlier := rig.service.fake("earlier"), {})
    earlier.sync(leaving=True)
    rig.begin()

    def meanwhile(cause):
        told.append(cause)
        reply = rig.service.http.get(f"/v1/jobs/{done}/artifacts/model.json")
        assert (reply.status_code, reply.json()["code"]) == (503, "storage_unavailable")
        rig.service.call("DELETE", f"/v1/jobs/{done}")
        assert rig.service.job(rig.job_id)["status"] == "running"
        rig.seaweed.start()

    rig.once_past(PIECE_BYTES, lambda _: rig.seaweed.kill())
    rig.send_large(on_trouble=meanwhile)
    assert len(told) == 1
    assert "Signature" not in told[0]
    assert rig.has_large()
    wait_until(lambda: len(rig.stored()) == 1, "the deletion that had to wait")


def test_an_upload_gives_up_on_a_bucket_that_takes_nothing(in_bucket, monkeypatch):
    monkeypatch.setattr(transfers, "GIVE_UP_SECONDS", 0.2)
    in_bucket.begin()
    in_bucket.proxy.watch = lambda chunk: chunk.replace(b"partNumber=1", b"partNumber=7")
    with pytest.raises(StorageLost, match=r"^127\.0\.0\.1 "):
        in_bucket.send_large()
