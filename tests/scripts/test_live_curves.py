"""Scripts' curves by step, on a real worker."""

import csv
import json

import pytest

from tests.cli.commands import call
from tests.scripts.jobs import order, script
from tests.support.cluster import wait_until

TRAINER = """
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    rows = [{"x": torch.randn(3), "labels": torch.randn(1)} for _ in range(20)]
    arguments = TrainingArguments(
        str(OUT), max_steps=12, per_device_train_batch_size=2, logging_steps=3, use_cpu=True,
        eval_strategy="steps", eval_steps=6, save_strategy="no", eval_on_start=True,
    )
    trainer = Trainer(Model(3, 1), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.state.save_to_json(str(OUT / "state.json"))
"""

# Goes on from the step after its checkpoint, which lags behind what it has logged.
LOGGING = """
    from tensorboard.summary import Writer
    attempt = int(os.environ["TRAINPORT_ATTEMPT"])
    writer = Writer(str(KEPT / "runs"))
    for step in range(3, 5) if (KEPT / "state").exists() else range(7):
        print(f"iter {100 + step}: loss 9")
        writer.add_scalar("Loss/train", attempt, step)
    writer.close()
    (KEPT / "state").write_text("2")
    if attempt == 1:
        time.sleep(600)
"""


def curve(cluster, job_id, name="loss"):
    points = cluster.call("GET", f"/v1/jobs/{job_id}/steps").json()["data"]
    return {point["step"]: point[name] for point in points if point[name] is not None}


def test_the_trainers_printed_lines_get_its_own_steps(cluster):
    job = cluster.run(script(TRAINER))
    history = json.loads(cluster.artifact(job["id"], "state.json"))["log_history"]
    for theirs, ours in [("loss", "loss"), ("eval_loss", "val_loss"), ("grad_norm", "grad_norm")]:
        logged = {entry["step"]: entry[theirs] for entry in history if theirs in entry}
        assert len(logged) >= 3
        assert curve(cluster, job["id"], ours) == pytest.approx(logged, rel=1e-3)
    assert [epoch["epoch"] for epoch in job["losses"]] == [1, 2]
    assert (job["progress"]["step"], job["progress"]["steps"]) == (12, 12)


def test_event_files_are_read_while_it_runs_and_each_step_counts_once_after_a_resume(cluster):
    job_id = cluster.submit(script(LOGGING))
    wait_until(lambda: curve(cluster, job_id) == dict.fromkeys(range(7), 1), "the first curve")
    order(cluster, "pause", job_id)
    cluster.call("POST", f"/v1/jobs/{job_id}/resume")
    assert cluster.wait(job_id)["status"] == "succeeded"
    assert curve(cluster, job_id) == {0: 1, 1: 1, 2: 1, 3: 2, 4: 2}


def test_reported_steps_show_everywhere_and_a_new_start_voids_them(cluster):
    code = """
        import trainport
        attempt = int(os.environ["TRAINPORT_ATTEMPT"])
        for step in range(0, 9) if attempt == 1 else range(1, 4):
            trainport.report(step=step, steps=3, loss=1 / (step + 1))
        trainport.report(step=2, val_loss=0.75, bleu=30)
        sys.exit(2 - attempt)
    """
    job_id = cluster.wait(cluster.submit(script(code)))["id"]
    assert list(curve(cluster, job_id)) == list(range(9))
    cluster.call("POST", f"/v1/jobs/{job_id}/resume")
    shown = call("watch", job_id, "--url", cluster.url).stdout
    assert "step 3/3: loss 0.25" in shown
    assert "step 2: val_loss 0.75" in shown
    assert "Best: step 2, val_loss 0.75" in shown
    table = cluster.call("GET", f"/v1/jobs/{job_id}/steps?format=csv").text
    rows = [(r["step"], r["loss"][:4], r["bleu"]) for r in csv.DictReader(table.splitlines())]
    assert rows == [("1", "0.5", ""), ("2", "0.33", "30.0"), ("3", "0.25", "")]


def test_watching_shows_a_validation_once_even_if_its_point_comes_before_its_epoch(cluster):
    code = """
        for epoch in (1, 2):
            print(f"Epoch {epoch}, Step [2/4], Loss: 0.9, val_loss: 0.{epoch}25")
            print(f"Epoch {epoch}, Step [4/4], Loss: 0.8, val_loss: 0.{epoch}75", flush=True)
            time.sleep(1)
    """
    shown = call("watch", cluster.run(script(code))["id"], "--url", cluster.url).stdout
    table = shown.partition("Best:")[0]
    assert [table.count(value) for value in ("0.125", "0.175", "0.225", "0.275")] == [1] * 4
