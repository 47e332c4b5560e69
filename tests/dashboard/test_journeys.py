"""What a user does in the browser, against a real service and a real worker."""

import json
import re
import subprocess

import safetensors.numpy
from playwright.sync_api import expect

from tests.support.cluster import TINY_JOB, clean_environment, wait_until

FLOWERS = "length,width,kind\n" + "".join(
    f"{row % 7 + row % 2 * 3.5},{'' if row == 5 else row % 11 / 4},{('iris', 'rose')[row % 2]}\n"
    for row in range(600)
)


def upload(tab, name, content):
    file = {"name": name, "mimeType": "text/csv", "buffer": content.encode()}
    tab.page.get_by_label("Choose a file").set_input_files(file)
    tab.click("Upload")


def last_epoch_drawn(tab):
    tab.click("By epoch")
    return int(tab.read_out("Loss", "End")[1].replace(",", ""))


def test_upload_submit_watch_pause_cancel_and_download(open_tab, cluster):
    tab = open_tab(cluster, "datasets")
    upload(tab, "flowers.csv", FLOWERS)
    expect(tab.row("Columns", "kind")).to_contain_text(re.compile("category.*irisrose"))
    expect(tab.row("Columns", "width").get_by_role("cell").nth(2)).to_have_text("1")

    tab.follow("Train on it")
    tab.field("Column to predict").select_option("kind")
    tab.field("Epochs").fill("1000000")
    tab.field("Model").select_option("linear")
    tab.click("Submit")
    expect(tab.title).to_contain_text("running")
    job_id = tab.resource_id
    try:
        expect(tab.curves("Loss")).to_have_count(2)
        drawn = last_epoch_drawn(tab)
        wait_until(lambda: last_epoch_drawn(tab) > drawn, "the curve to grow")
        expect(tab.curves("val_accuracy")).to_have_count(1)
        tab.click("Pause")
        expect(tab.title).to_contain_text("paused")
        tab.page.keyboard.press("Enter")  # The focus has stayed, on what is now Resume.
        expect(tab.card("Attempts").locator("tbody")).to_have_count(2)
        tab.click("Cancel")
        tab.click("Cancel job")
        expect(tab.title).to_contain_text("cancelled")
    finally:
        cluster.call("POST", f"/v1/jobs/{job_id}/cancel")

    weights = tab.download("model.safetensors")
    assert weights == cluster.artifact(job_id, "model.safetensors")
    assert safetensors.numpy.load(weights)
    assert len(tab.download("metrics.csv").splitlines()) == 1 + len(cluster.metrics(job_id))
    expect(tab.card("Logs")).to_contain_text("parameters")
    assert tab.download("Download all").decode() == cluster.logs(job_id)

    tab.click("Delete")
    tab.click("Delete job")
    expect(tab.title).to_have_text("Jobs")
    assert cluster.http.get(f"/v1/jobs/{job_id}").status_code == 404


def test_the_curl_command_submits_what_the_form_does(open_tab, cluster, tmp_path):
    name = 'it\'s $HOME and `pwd` \\ "here"'
    tab = open_tab(cluster, "submit")
    tab.field("Name").fill(name)
    tab.field("Model").select_option("linear")
    tab.field("Epochs").fill("2")
    tab.page.get_by_text("More settings").click()
    tab.field("Seed").fill("7")
    command = tab.card("From a shell").locator("pre").inner_text()
    environment = clean_environment() | {"no_proxy": "*"}
    shell = subprocess.run(
        ["sh", "-c", command], capture_output=True, env=environment, cwd=tmp_path
    )
    tab.click("Submit")
    expect(tab.title).to_have_text(f"{name}succeeded")
    by_shell = cluster.wait(json.loads(shell.stdout)["id"])
    assert by_shell["spec"] == cluster.job(tab.resource_id)["spec"]

    tab.click("Train longer")
    tab.field("Epochs in all").fill("5")
    tab.field("Epochs in all").press("Enter")
    expect(tab.page.get_by_text("5 / 5")).to_be_visible()
    expect(tab.title).to_contain_text("succeeded")

    tab.follow("Run again")
    shown = json.loads(tab.field("The job as JSON").input_value())
    assert (shown["name"], shown["seed"], shown["epochs"]) == (name, 7, 5)


def test_a_refusal_is_shown_at_its_field_and_nothing_typed_is_lost(open_tab, cluster):
    tab = open_tab(cluster, "submit")
    tab.may_fail_with = ["422"]
    tab.field("Name").fill("kept")
    tab.field("Learning rate").fill("fast")
    tab.click("Submit")
    expect(tab.field("Learning rate")).to_be_focused()
    expect(tab.field("Learning rate")).to_have_accessible_description(re.compile("number"))
    tab.field("Learning rate").fill("0.05")
    tab.click("Check first")
    expect(tab.card("With every default filled in")).to_contain_text('"name": "kept"')

    tab.click("JSON")
    tab.field("The job as JSON").fill('{"dataset": ')
    tab.click("Submit")
    expect(tab.card("Settings")).to_contain_text("The job is not valid JSON")
    tab.field("The job as JSON").fill('{"dataset": "synthetic", "epoch": 3}')
    tab.click("Submit")
    expect(tab.card("Settings").get_by_role("status")).to_contain_text("epochs")

    tab.go("datasets")
    upload(tab, "empty.csv", "")
    expect(tab.field("Choose a file, or drop it here")).to_have_accessible_description(
        re.compile("empty")
    )


def test_a_comparison_and_a_sweep_go_from_the_form_to_their_charts(open_tab, cluster):
    tab = open_tab(cluster, "experiments")
    tab.follow("New comparison")
    tab.click("JSON")
    tab.field("The job as JSON").fill(json.dumps(TINY_JOB))
    tab.click("Submit")
    expect(tab.title).to_contain_text("succeeded")
    comparison = cluster.call("GET", f"/v1/comparisons/{tab.resource_id}").json()
    expect(tab.page.get_by_text(comparison["recommendation"])).to_be_visible()
    expect(tab.curves("Training loss")).to_have_count(3)
    expect(tab.card("Speed")).to_contain_text(f"{comparison['results'][2]['speedup']:.2f}")

    tab.go("submit?kind=sweeps")
    tab.field("Name").fill("three rates")
    tab.field("Model").select_option("linear")
    tab.field("Epochs").fill("2")
    tab.field("Fields to sweep").fill('{"optimizer.lr": [0.0001, 0.02, 0.001]}')
    tab.click("Submit")
    expect(tab.title).to_contain_text("succeeded")
    best = cluster.call("GET", f"/v1/sweeps/{tab.resource_id}").json()["best"]
    expect(tab.card("Trials").locator("tbody").first).to_contain_text(f"{best['number']} best")
    expect(tab.card("loss by optimizer.lr").locator("circle")).to_have_count(3)
    tab.go("experiments")
    expect(tab.row("Sweeps", "three rates")).to_contain_text("3 / 3")


def test_the_docs_load_and_send_a_request(open_tab, cluster):
    page = open_tab(cluster).page
    page.get_by_role("link", name="API").click()
    operation = page.locator("#operations-Jobs-submit_job")
    operation.locator(".opblock-summary-control").click()
    with page.expect_response(lambda reply: reply.request.method == "POST") as answered:
        operation.get_by_role("button", name="Execute").click()
    job_id = answered.value.json()["id"]
    expect(operation.locator(".live-responses-table")).to_contain_text(job_id)
    assert cluster.wait(job_id)["status"] == "succeeded"
