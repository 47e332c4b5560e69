import json
import logging

import pytest

from tests.cli.commands import call
from tests.client.stand_ins import serving
from trainport import Client, TrainportError

KEY = "tp_s3cret"
COMMANDS = [
    ["jobs"],
    ["models"],
    ["me"],
    ["datasets"],
    ["files"],
    ["upload", "-"],
    ["predict", "job_1", "-"],
    ["workers"],
    ["workers", "drain", "a"],
    ["workers", "undrain", "a"],
    ["submit", "-"],
    *([verb, "job_1"] for verb in ("status", "watch", "logs", "pause", "resume", "cancel")),
    *([verb, "job_1"] for verb in ("download", "delete", "report")),
    ["evaluate", "job_1", "ds_1"],
]


@pytest.fixture(scope="module")
def refusing():
    """A server that notes each caller's credentials and turns them down."""

    def answer(exchange):
        server.seen.append(exchange.headers["Authorization"])
        problem = {"title": "No", "status": server.status, "code": "no", "detail": "Ask an admin."}
        exchange.reply(server.status, json.dumps(problem).encode())

    with serving(answer) as server:
        yield server


@pytest.fixture(params=[401, 403])
def server(refusing, request):
    refusing.seen, refusing.status = [], request.param
    return refusing


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_refused_key_is_sent_once_and_gives_the_services_advice(server, command):
    options = {"input": "dataset: mnist", "expect": 2}
    environment = {"TRAINPORT_URL": server.url, "TRAINPORT_API_KEY": f"{KEY}\r\n"}
    by_variable = call(*command, env=environment, **options)
    by_flag = call(*command, "--api-key", "other", env=environment, **options)
    assert server.seen == [f"Bearer {KEY}", "Bearer other"]
    assert by_variable.stderr == by_flag.stderr == "Error: Ask an admin.\n"


def test_flags_before_a_subcommand_count(server):
    call("workers", "--url", server.url, "--api-key", KEY, "drain", "a", expect=2)
    assert server.seen == [f"Bearer {KEY}"]


@pytest.mark.parametrize("command", [["jobs"], ["workers", "--api-key", KEY, "drain"]])
def test_help_never_shows_the_key(command):
    assert KEY not in call(*command, "--help", env={"TRAINPORT_API_KEY": KEY}).stdout


@pytest.mark.parametrize("key", [f"{KEY}\nX: y", f"Bearer {KEY}", f"\u201c{KEY}\u201d"])
def test_a_key_that_cannot_be_sent_is_not_quoted(key):
    message = call("jobs", "--api-key", key, "--url", "http://127.0.0.1:0", expect=2).stderr
    assert "trainport keys create" in message
    assert KEY not in message


def test_the_key_is_in_no_log_and_no_repr(server, caplog):
    caplog.set_level(logging.DEBUG)
    with Client(server.url, api_key=KEY) as client, pytest.raises(TrainportError) as raised:
        client.health()
    assert server.url in caplog.text
    assert KEY not in f"{caplog.text}{client!r}{vars(client)}{raised.value!r}"
