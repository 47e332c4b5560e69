import subprocess
import sys

import pytest

from tests.gpu.devices import COUNT, real_gpu
from tests.support.cluster import TINY_JOB, wait_until

pytestmark = [pytest.mark.gpu, real_gpu]

FILL_UNTIL_STDIN_CLOSES = f"""
import sys, torch
held = []
for index in range({COUNT}):
    size = 2**34
    while size >= 2**24:
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device=index))
        except torch.OutOfMemoryError:
            size //= 2
print("full", flush=True)
sys.stdin.read()
"""


def test_a_card_that_another_program_has_filled_withdraws_and_returns(gpus):
    def problems():
        (worker,) = gpus.call("GET", "/v1/workers").json()["data"]
        return {(problem["code"], problem["device"]) for problem in worker["problems"]}

    command = [sys.executable, "-c", FILL_UNTIL_STDIN_CLOSES]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"full\n"
        job_id = gpus.submit(TINY_JOB | {"max_attempts": 1, "parallel": {"accelerator": "cuda"}})
        withdrawn = {("device_unusable", f"cuda:{index}") for index in range(COUNT)}
        wait_until(lambda: problems() == withdrawn, "every card to withdraw")
        assert gpus.job(job_id)["status"] in ("queued", "running")
    assert gpus.wait(job_id, timeout=90)["status"] == "succeeded"
    wait_until(lambda: not problems(), "every card to return")
