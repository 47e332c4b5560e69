import json
import re
import subprocess
import sys

import pytest

from tests.cli.commands import ROOT, run
from tests.support.cluster import clean_environment

EXAMPLES = ROOT / "examples"
SCRIPTS = {
    "curl": [EXAMPLES / "with_curl.sh"],
    "httpx": [sys.executable, EXAMPLES / "with_httpx.py"],
}


def execute(command, env, **options):
    environment = clean_environment() | {"no_proxy": "*"} | env
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


@pytest.mark.parametrize("name", ["convnet_cifar10_dp.json", "fashion_mnist.yaml"])
def test_the_specs_that_need_a_download_are_accepted(cluster, name):
    spec = json.loads(run("submit", EXAMPLES / name, "--dry-run", "--url", cluster.url).stdout)
    assert spec["parallel"]["devices"] == 2
    assert spec["dataset"]["name"] in name


@pytest.mark.parametrize(("script", "strategy"), [("curl", "ddp"), ("httpx", "dp")])
def test_a_script_prints_the_ten_losses_of_the_linear_job(cluster, script, strategy):
    command = [*SCRIPTS[script], EXAMPLES / f"linear_{strategy}.json"]
    result = execute(command, {"TRAINPORT_URL": cluster.url})
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r'(?:"loss":|Loss:) ?([\d.]+)', result.stdout)]
    assert len(losses) == 10
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(("lr", "cause"), [(-1, "optimizer.lr"), (1e9, "diverged")])
def test_a_script_fails_when_its_job_is_refused_or_fails(cluster, tmp_path, script, lr, cause):
    spec = {"dataset": "synthetic", "optimizer": {"name": "sgd", "lr": lr}}
    (tmp_path / "job.json").write_text(json.dumps(spec))
    result = execute([*SCRIPTS[script], tmp_path / "job.json"], {"TRAINPORT_URL": cluster.url})
    assert result.returncode == 1
    assert cause in result.stdout + result.stderr


def test_the_client_example_trains_resumes_and_saves(cluster, tmp_path):
    command = [sys.executable, EXAMPLES / "with_client.py"]
    result = execute(command, {"TRAINPORT_URL": cluster.url}, cwd=tmp_path)
    assert "Trained 5 epochs" in result.stdout, result.stderr
    assert (tmp_path / "model.safetensors").stat().st_size > 0


def test_the_demo_gives_the_same_losses_under_dp_and_ddp_and_leaves_nothing(tmp_path):
    environment = {"TRAINPORT_CPU_DEVICES": "2", "TMPDIR": str(tmp_path)}
    result = execute([sys.executable, EXAMPLES / "demo.py"], environment)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"under (\w+) on cpu:0, cpu:1", result.stdout) == ["DP", "DDP"]
    losses = [float(loss) for loss in re.findall(r"Loss: (\S+)", result.stdout)]
    assert len(losses) == 20
    assert losses[:10] == pytest.approx(losses[10:], abs=1e-4)
    assert list(tmp_path.glob("trainport*")) == []


@pytest.mark.parametrize("name", ["custom_model", "char_lm"])
def test_an_example_of_own_code_learns(cluster, name):
    folder = EXAMPLES / name
    bundle = ["--bundle", folder] if name == "char_lm" else []
    submitted = run("submit", folder / "job.yaml", *bundle, "--json", "--url", cluster.url)
    job = cluster.wait(json.loads(submitted.stdout)["id"])
    assert job["status"] == "succeeded", job["error"]
    assert job["losses"][-1]["val_loss"] < 0.7 * job["losses"][0]["loss"]
