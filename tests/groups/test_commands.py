"""`compare`, `sweep` and the job commands on their ids, with a real worker."""

import json

import pytest

from tests.cli.commands import ROOT
from tests.support.cluster import ENDLESS_JOB, TINY_JOB
from trainport import Client

EXAMPLES = ROOT / "examples"


def test_compare_prints_a_table_and_one_line_of_advice(trainport):
    result = trainport("compare", "-", "--variants", "single,ddp:2", input=json.dumps(TINY_JOB))
    headline, headers, single, ddp, advice = result.stdout.splitlines()
    assert headers.split()[:4] == ["VARIANT", "SAMPLES/S", "SPEED-UP", "EFFICIENCY"]
    assert single.split()[5:7] == ["1.00x", "100%"]
    assert ddp.startswith("ddp on 2 devices")
    comparison_id = headline.split()[0]
    shown = json.loads(trainport("status", comparison_id, "--json").stdout)
    assert shown["recommendation"] == advice
    assert comparison_id in trainport("comparisons").stdout
    assert len(json.loads(trainport("jobs", "--group", comparison_id, "--json").stdout)) == 2
    trainport("delete", comparison_id)
    assert "`trainport comparisons`" in trainport("status", comparison_id, expect=2).stderr


def test_a_watched_sweep_ranks_its_trials_and_shows_their_text_as_text(trainport):
    parameters = {"optimizer.lr": [0.001, 0.1], "name": ["[red]\u202e"]}
    spec = json.dumps({"job": TINY_JOB, "parameters": parameters})
    result = trainport("sweep", "-", "--watch", input=spec)
    assert [line.split()[0] for line in result.stdout.splitlines()[2:4]] == ["2", "1"]
    assert "Best: trial 2 (job_" in result.stdout
    assert "name = [red]\\u202e" in result.stdout
    assert "\u202e" not in result.stdout + result.stderr


def test_a_sweep_is_listed_cancelled_and_deleted_by_its_id(trainport, cluster):
    spec = json.dumps({"job": ENDLESS_JOB, "parameters": {"seed": [1, 2]}, "max_parallel": 1})
    sweep_id = trainport("sweep", "-", input=spec).stdout.strip()
    assert sweep_id in trainport("sweeps", "--status", "running").stdout
    with Client(cluster.url) as client, pytest.raises(TimeoutError, match="still running"):
        client.wait_for_sweep(sweep_id, timeout=0.1)
    assert "trainport cancel" in trainport("delete", sweep_id, expect=2).stderr
    assert trainport("cancel", sweep_id).stdout == f"{sweep_id} cancelled\n"
    assert json.loads(trainport("watch", sweep_id, "--json", expect=4).stdout)["best"] is None
    trainport("delete", sweep_id)


@pytest.mark.parametrize(
    ("arguments", "spec", "advice"),
    [
        (["compare"], "dataset: synthetic\nepochs: 1", "line 2: job.epochs"),
        (["compare"], "job: {dataset: synthetic}\nepochs: 1", "line 2: epochs"),
        (["compare", "--variants", "ddp:x"], "dataset: synthetic", "single,dp,ddp:2"),
        (["sweep"], "dataset: synthetic", "A sweep looks like"),
        (
            ["sweep"],
            "job: {dataset: synthetic}\nparameters:\n  seed: [1]\n  optimizer.lr: [-1]",
            "line 4",
        ),
        (["sweep"], "job:\n  model: {code_file: none.py}", "line 2: model.code_file"),
    ],
)
def test_a_bad_spec_is_refused_with_its_line(trainport, arguments, spec, advice):
    assert advice in trainport(*arguments, "-", input=spec, expect=2).stderr


@pytest.mark.parametrize("command", [["compare", "--no-wait"], ["sweep"]])
def test_the_examples_are_accepted(trainport, service, command):
    spec = EXAMPLES / f"{command[0]}_fashion_mnist.yaml"
    queued = json.loads(trainport(*command, spec, "--json", "--url", service.url).stdout)
    assert queued["status"] == "queued"
