"""Where webhooks may go. No name is looked up, and only the tests' own receiver is connected to."""

import asyncio
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpcore
import pytest

from tests.support.receiver import Receiver
from trainport.refusal import Refusal
from trainport_service.errors import CannotStart
from trainport_service.webhooks.call import Caller, GuardedNetwork
from trainport_service.webhooks.guard import Guard

PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
NOT_PUBLIC = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
    *("100.64.0.1", "192.0.0.192", "198.18.0.1", "224.0.0.1", "255.255.255.255"),
    *("::1", "::", "fe80::1", "fd00::1", "fec0::1", "ff0e::1", "2001:db8::1"),
    # IPv4 addresses in IPv6 ones: mapped, compatible, translated, NAT64, 6to4 and Teredo.
    *("::ffff:10.0.0.1", "::10.0.0.1", "::ffff:0:a00:1", "64:ff9b::a00:1", "64:ff9b:1::a00:1"),
    *("2002:a00:1::1", "2001:0:a00:1::1"),
]


class Switchboard(httpcore.AsyncNetworkBackend):
    """Notes the address that is asked for, and connects to the receiver in its place."""

    def __init__(self, receiver):
        self.receiver, self.asked = receiver, []

    async def connect_tcp(self, host, port, *_):
        self.asked.append(host)
        return await httpcore.AnyIOBackend().connect_tcp(*self.receiver.server_address)


def post(receiver, *answers, url="http://hook.test/", allowed=None, **options):
    """How a call went, and the addresses that it tried. Each lookup takes the next answer."""
    switchboard, lookups = Switchboard(receiver), iter(answers)
    with ThreadPoolExecutor(1) as threads:
        network = GuardedNetwork(Guard(allowed), threads, lambda _: next(lookups), switchboard)
        return asyncio.run(Caller(network, **options).post(url, {}, "{}")), switchboard.asked


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


def test_an_address_that_is_not_public_is_refused_as_a_literal_and_behind_a_name(receiver):
    for address in NOT_PUBLIC:
        with pytest.raises(Refusal, match="not a public address"):
            Guard(None).check_url(f"http://[{address}]/" if ":" in address else f"http://{address}")
        miss, asked = post(receiver, [address])
        assert (miss.is_final, asked) == (True, []), address
    for address in PUBLIC:
        miss, asked = post(receiver, [address])
        assert (miss, len(asked)) == (None, 1), address
    assert len(receiver.calls) == len(PUBLIC)


@pytest.mark.parametrize(
    "host",
    [
        "2130706433",
        "0x7f.1",
        "127.1",
        "0177.0.0.1",
        "LocalHost.",
        "a:b@hook.test",
        "[::1",
        ":80",
        "a:99999",
    ],
)
def test_a_disguised_or_malformed_url_is_refused_at_submit(host):
    with pytest.raises(Refusal):
        Guard(None).check_url(f"http://{host}/")


def test_the_address_that_was_checked_is_the_one_connected_to(receiver):
    assert post(receiver, ["10.0.0.1", PUBLIC[0]], ["10.0.0.1"]) == (None, [PUBLIC[0]])
    assert receiver.calls[0].headers["host"] == "hook.test"


def test_the_operator_allows_only_the_networks_named(receiver):
    found = ["10.2.0.1", "10.1.0.1"]
    assert post(receiver, found, allowed="::1, 10.1.0.0/16") == (None, ["10.1.0.1"])
    with pytest.raises(CannotStart, match="--allow-webhooks-to"):
        Guard("intranet")


def test_a_redirect_is_not_followed(receiver):
    with Receiver(307, {"Location": receiver.url}) as redirecting:
        miss, asked = post(redirecting, PUBLIC, PUBLIC)
    assert ("307" in miss.cause, len(asked), receiver.calls) == (True, 1, [])


def test_a_target_can_hold_a_call_neither_by_silence_nor_by_its_reply():
    with Receiver(hangs=True) as silent:
        assert "in time" in post(silent, PUBLIC, timeout_seconds=0.2)[0].cause
    with Receiver(200, {"Content-Length": str(2**40)}) as endless:
        assert post(endless, PUBLIC)[0] is None
    with Receiver(200, {"Padding": "x" * 300_000}) as wordy:
        assert "not HTTP" in post(wordy, PUBLIC)[0].cause


def test_tls_verifies_the_name_and_not_the_address(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
        " -subj /CN=hook.test -addext subjectAltName=DNS:hook.test"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with Receiver(tls=tls) as receiver:
        assert "self-signed" in post(receiver, PUBLIC, url="https://hook.test/")[0].cause
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert "mismatch" in post(receiver, PUBLIC, url="https://other.test/")[0].cause
        assert post(receiver, PUBLIC, url="https://hook.test/")[0] is None
    assert len(receiver.calls) == 1
