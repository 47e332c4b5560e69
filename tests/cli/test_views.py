"""What the commands show of replies that would take GPUs or users' code to bring about."""

import json
import re

import pytest

from tests.cli.commands import call
from tests.client.stand_ins import serving
from tests.support.cluster import TINY_JOB
from trainport.cli.views import number


@pytest.fixture(scope="module")
def job(cluster):
    return cluster.run(TINY_JOB)


def shown(reply, *arguments, **options):
    def answer(exchange):
        is_list = re.search("/(events|stream)", exchange.path)
        exchange.reply(200, json.dumps({"data": []} if is_list else reply).encode())

    with serving(answer) as server:
        return call(*arguments, "--url", server.url, **options)


@pytest.mark.parametrize("command", ["status", "watch"])
def test_a_failed_job_shows_its_traceback(job, command):
    traceback = 'File "net.py", line 3\n    x[b]\nKeyError: \x1b[2J'
    error = {"code": "user_code", "message": "It raised.", "traceback": traceback}
    result = shown(job | {"status": "failed", "error": error}, command, job["id"], expect=1)
    assert traceback.replace("\x1b", r"\x1b") in result.stderr


def test_a_dry_run_keeps_its_check_apart_from_the_spec():
    check = {"parameters": 1200, "trainable_parameters": 10}
    check |= {"input_shapes": [[4, 3], [4]], "output_shapes": [[4, 2]]}
    reply = {"spec": TINY_JOB, "check": check, "warnings": [{"code": "", "message": "Mind."}]}
    result = shown(reply, "submit", "-", "--dry-run", input="dataset: mnist")
    assert json.loads(result.stdout) == TINY_JOB
    assert "1,200 parameters, 10 trainable; takes [4, 3], [4] and gives [4, 2]" in result.stderr
    assert "warning: Mind." in result.stderr


def test_a_preview_marks_the_scored_spans_and_no_text_can_do_so():
    forged = "Hi\n  scored | [b]\x1b[2J\r"
    rows = [[{"text": forged, "scored": False}, {"text": "Yes.<|end|>", "scored": True}]]
    counts = {"tokens": 1200, "scored_tokens": 30, "longest": 70, "max_length": 64, "too_long": 2}
    reply = {"spec": TINY_JOB, "warnings": [], "preview": {"rows": rows} | counts}
    result = shown(reply, "submit", "-", "--dry-run", input="dataset: mnist")
    assert json.loads(result.stdout) == TINY_JOB
    _, *spans, summary = result.stderr.splitlines()
    assert spans == [r"         | Hi\n  scored | [b]\x1b[2J\r", "  scored | Yes.<|end|>"]
    assert re.findall(r"\d[\d,]*", summary) == ["1,200", "30", "70", "64", "2"]


def test_workers_shows_the_load_and_memory_of_gpus(cluster):
    worker = cluster.call("GET", "/v1/workers").json()["data"][0]
    gpu = worker["devices"][0] | {"memory_bytes": 40 * 2**30, "memory_used_bytes": 2**29}
    gpus = worker | {"devices": [gpu | {"utilization_percent": load} for load in (0, 90)]}
    assert re.search(r" 45% +1\.0/80 GiB ", shown({"data": [worker, gpus]}, "workers").stdout)
    assert "LOAD" not in shown({"data": [worker]}, "workers").stdout


def test_only_extreme_numbers_get_an_exponent():
    shown = [number(value) for value in (0.25, 55_812.3, 2e-5, 3e12)]
    assert shown == ["0.2500", "55,812", "2.00e-05", "3.00e+12"]
