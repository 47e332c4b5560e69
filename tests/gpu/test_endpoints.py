"""An endpoint on a GPU answers as the same job's `predict` does on a CPU."""

import pytest

from tests.serving.test_adapters import CHAT, tuned_to_say
from tests.support.hub import repository
from tests.support.language import write_language_model
from tests.support.uploads import houses, predict, to_csv, upload

pytestmark = pytest.mark.gpu
PATH = "/v1/endpoints/on-a-gpu"


def served(gpus, job, **request):
    gpus.call("PUT", PATH, json={"job": job["id"], "devices": 1})
    try:
        return gpus.call("POST", f"{PATH}/predict", **request).json()["data"]
    finally:
        gpus.call("DELETE", PATH)


def test_a_table(gpus):
    rows = houses(60)
    job = gpus.run({"dataset": {"id": upload(gpus, rows), "target": "grade"}, "epochs": 1})
    on_gpu = served(gpus, job, files={"file": to_csv(rows)})
    for row, wanted in zip(on_gpu, predict(gpus, job, to_csv(rows)), strict=True):
        assert row["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-4)


@pytest.mark.parametrize("lora", [True, False])
def test_a_language_model_greedy_and_drawn(gpus, lora):
    pytest.importorskip("peft")
    write_language_model(repository(gpus, "served"))
    job = tuned_to_say(gpus, "one tea", "served", lora=lora)
    for options in ({}, {"temperature": 0.1, "top_p": 0.5, "seed": 1}):
        (row,) = served(gpus, job, json={"inputs": [{"messages": CHAT}]} | options)
        assert (row["prediction"], row["finish_reason"]) == ("one tea", "stop")
