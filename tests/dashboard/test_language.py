"""Curves by step, and the way from a file of chats to a tuned model's downloads."""

import json
import re

from playwright.sync_api import expect

from tests.dashboard.test_forms import body, submit
from tests.dashboard.test_pages import MARKUP
from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch, started

LONG_EPOCH = TINY_JOB | {"dataset": {"name": "synthetic", "validation": 0.2}, "epochs": 1}
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def point(step, loss, val_loss=None):
    fields = {"step": step, "epoch": 1, "loss": loss, "lr": 1 / step, "grad_norm": 2}
    scores = {"val_loss": val_loss, "metrics": {"val_rmse": 2 * val_loss}} if val_loss else {}
    return {"type": "step", "point": fields | scores}


def progressed(step, loss, steps=100):
    progress = {"epoch": 1, "epochs": 1, "step": step, "steps": steps, "loss": loss}
    return {"type": "progress", "progress": progress | {"tokens_per_second": 1234}}


def test_one_long_epoch_is_drawn_by_step_as_it_goes(team, as_admin):
    worker = team.fake()
    job_id = team.submit(LONG_EPOCH | {"name": "long", "validate_every_steps": 20})
    tab = as_admin(f"jobs/{job_id}")
    first, summary = worker.take(), tab.page.locator("dl")
    worker.report(first, point(10, 9), point(20, 8, val_loss=3))
    worker.put_checkpoint(first, step=20)
    worker.report(first, point(30, 7), point(40, 6, val_loss=1), progressed(40, 6))
    expect(summary).to_contain_text(re.compile("Step40 / 100.*6.000.*1.000step 40.*1,234 tokens/s"))
    assert tab.read_out("Loss", "End", "ArrowLeft")[:5] == ["Step", "30", "training", "7.000"]
    assert tab.read_out("Gradient norm", "Home") == ["Step", "10", "grad_norm", "2.000"]
    assert [len(tab.points(chart)) for chart in ("Learning rate", "val_rmse")] == [4, 2]

    worker.exit(first, "crashed")
    second = worker.take()
    worker.report(second, started(0, 20), point(35, 5), point(40, 4, 3.5), progressed(40, 4))
    expect(summary).to_contain_text(re.compile("4.000.*3.000step 20"))
    assert tab.read_out("Loss", "End", "ArrowLeft", "ArrowLeft")[:2] == ["Step", "20"]
    tab.go("jobs")
    expect(tab.row("Queue", "long")).to_contain_text(re.compile("Step 40 / 100.*4.000.*step 20"))

    worker.report(second, point(100, 2, 4), epoch(1, 5, 4))
    worker.put_artifact(second, "model.safetensors")
    worker.exit(second)
    tab.go(f"jobs/{job_id}")
    expect(tab.row("Downloads", "Best weights: step 20")).to_contain_text("model.safetensors")
    marked = float(tab.card("Loss").locator("line.mark").get_attribute("x1"))
    assert abs(marked - tab.points("Loss")[1][0]) < 0.1
    assert len(tab.download("steps.csv").splitlines()) == 1 + 5
    tab.click("By epoch")
    tab.page.reload()
    expect(tab.curves("Loss")).to_have_count(2)
    assert tab.read_out("Loss", "End")[:2] == ["Epoch", "1"]


def test_a_long_curve_is_fetched_thinned_and_overlaid_by_step(team, as_admin):
    worker, job_ids = team.fake(), []
    for name, steps in [("dense", range(1, 5001)), ("sparse", (1, 4999))]:
        job_ids.append(team.submit(LONG_EPOCH | {"name": name}))
        assignment = worker.take()
        points = [point(step, 50 if step == 3777 else 1 / step) for step in steps]
        for first in range(0, len(points), 500):
            worker.report(assignment, *points[first : first + 500])
    tab = as_admin(f"overlay?jobs={','.join(job_ids)}")
    expect(tab.curves("Training loss")).to_have_count(2)
    shown = " ".join(tab.read_out("Training loss", "End"))
    assert shown == "Step 5,000 sparse at 4,999 2.00e-4 dense 2.00e-4"
    assert sum("/steps" in url for url in tab.requests) == 2


def test_chats_go_from_their_page_through_a_preview_to_a_longer_run(team, as_admin):
    rows = (json.dumps({"messages": CHAT}) + "\n") * 30
    dataset_id = team.dataset(rows.encode(), name="chats.jsonl")
    worker = team.fake(extras=["huggingface", "llm"])
    tab = as_admin(f"datasets/{dataset_id}", viewport={"width": 360, "height": 700})
    expect(tab.page.locator("dl")).to_contain_text("Layoutchat")
    expect(tab.row("Columns", "messages").get_by_role("cell").nth(1)).to_have_text("messages")
    tab.follow("Train on it")
    model = {"name": "huggingface", "repo": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": True}
    assert body(tab) == {"dataset": {"id": dataset_id}, "model": model}

    tab.field("LoRA rank").fill("4")
    assert body(tab)["model"]["lora"] == {"rank": 4}
    tab.field("LoRA rank").fill("")
    assert body(tab)["model"] == model
    tab.page.get_by_label("Train a LoRA adapter").uncheck()
    assert "lora" not in body(tab)["model"]
    tab.field("Most tokens in a row").fill("64")
    tab.field("Task").select_option("classification")
    assert body(tab)["dataset"] == {"id": dataset_id}
    tab.field("Task").select_option("")
    tab.field("Most steps").fill("3")
    tab.click("JSON")
    asked = json.loads(tab.field("The job as JSON").input_value())
    assert asked["dataset"]["max_length"] == 64
    asked["model"]["lora"] = {"rank": 4, "alpha": 2}
    tab.field("The job as JSON").fill(json.dumps(asked))
    tab.click("Form")
    assert json.loads(tab.field("model.lora").input_value()) == {"rank": 4, "alpha": 2}

    tab.click("Check first")
    spans = [{"text": f"{MARKUP} a\n", "scored": False}, {"text": " Hi\tyou", "scored": True}]
    counts = {"tokens": 900, "scored_tokens": 90, "longest": 70, "max_length": 64, "too_long": 2}
    found = {"spec": {}, "warnings": [], "preview": {"rows": [spans]} | counts}
    worker.answer(worker.take_call(), json.dumps(found).encode())
    preview = tab.card("What is scored")
    expect(preview).to_contain_text(re.compile("Scored9010%.*too long2they lose their end"))
    assert preview.locator("pre").text_content() == f"{MARKUP} a\n Hi\tyou"
    assert preview.locator("pre mark").text_content() == " Hi\tyou"
    signs = preview.locator("[data-sign]").evaluate_all("all => all.map(e => e.dataset.sign)")
    assert signs == ["↵", "·", "→"]
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360

    job_id = submit(tab, team)["id"]
    assignment = worker.take()
    for name in ("model.safetensors", "adapter_model.safetensors", "adapter_config.json"):
        worker.put_artifact(assignment, name)
    worker.exit(assignment)
    expect(tab.row("Downloads", "huggingface.tar")).to_contain_text("made on request")
    expect(tab.row("Downloads", "adapter_model.safetensors")).to_contain_text("LoRA adapter")
    expect(tab.row("Downloads", "model.onnx")).to_have_count(0)
    tab.click("Train longer")
    expect(tab.field("Epochs in all")).to_have_count(0)
    tab.field("Steps in all").fill("50")
    tab.click("Resume")
    expect(tab.title).to_contain_text(re.compile("queued|running"))
    assert team.job(job_id)["spec"]["max_steps"] == 50
    tab.follow("Run again")
    again = json.loads(tab.field("The job as JSON").input_value())
    assert again == asked | {"max_steps": 50, "seed": assignment.spec.seed}
