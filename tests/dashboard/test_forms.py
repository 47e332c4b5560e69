"""The form is a faithful view of the request: what it shows is sent, and nothing is lost."""

import json
import re

from playwright.sync_api import expect

from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB

TABLE = "size,colour,price,id\n" + "".join(
    f"{row % 9},{('red', 'blue')[row % 2]},{row % 13 + 0.5},{row}\n" for row in range(60)
)


def command(tab):
    return tab.card("From a shell").locator("pre").inner_text()


def body(tab):
    return json.loads(command(tab).partition("-d '")[2].removesuffix("'"))


def submit(tab, service, kind="jobs"):
    tab.click("Submit")
    tab.page.wait_for_url(re.compile(f"#/{kind}/"))
    return service.get(f"/v1/{kind}/{tab.resource_id}")


def test_run_again_keeps_what_was_asked_and_derives_the_rest_anew(team, as_admin):
    team.fake()  # Placing the job decides its `micro_batch_size`.
    asked = {
        "dataset": {"name": "synthetic", "noise": 0.5},
        "model": {"name": "mlp", "hidden": [8, 4]},
        "optimizer": {"name": "sgd", "weight_decay": 0.9999},
        "schedule": {"name": "step", "gamma": 0.5},
        "tags": ["a,b"],
        "stall_seconds": None,
        "shuffle": False,
    }
    first = team.job(team.submit(asked))["spec"]
    tab = as_admin(f"jobs/{team.get('/v1/jobs')['data'][0]['id']}")
    tab.follow("Run again")
    tab.click("Form")
    assert body(tab) == asked | {"seed": first["seed"], "epochs": first["epochs"]}
    expect(tab.field("model.hidden")).to_have_value("[8, 4]")
    expect(tab.field("stall_seconds")).to_have_value("null")

    tab.field("Model").select_option("linear")
    expect(tab.card("Settings")).to_contain_text(re.compile("Left out:.*model.hidden"))
    tab.field("Model").select_option("mlp")
    tab.field("Optimizer").select_option("adam")
    tab.field("Batch size").fill("2")
    tab.page.get_by_text("More settings").click()
    tab.field("Schedule").select_option("cosine")
    expect(tab.field("Loss").locator("option[value=huber]")).to_have_count(1)
    tab.field("dataset.noise").fill("0.2.")
    tab.click("JSON")
    expect(tab.field("dataset.noise")).to_have_accessible_description(re.compile("not valid JSON"))
    tab.field("dataset.noise").fill("0.25")
    assert submit(tab, team)["spec"] == first | {
        "dataset": first["dataset"] | {"noise": 0.25},
        "optimizer": {"name": "adam", "lr": 0.001, "weight_decay": 0.9999},
        "schedule": {"name": "cosine", "warmup_steps": 0},
        "batch_size": 2,
        "micro_batch_size": 2,
    }
    tab.page.go_back()
    expect(tab.field("Batch size")).to_have_value("2")


def test_jobs_with_code_run_again_to_the_digit(open_tab, tmp_path):
    model = {"code": "class Net: ...", "args": {"scale": 1.0, "salt": 2**53 + 1}}
    script = {"code": "print(1)\n", "args": ["--fast"], "env": {"TOKEN": "secret"}}
    script |= {"workdir": "src", "keep": ["*.pt", "!tmp/"]}
    with Service(tmp_path, allow_code=True) as service:
        tab = open_tab(service)
        for asked in ({"dataset": "synthetic", "model": model}, {"script": script}):
            first = service.job(service.submit(asked))
            tab.go(f"submit?from={first['id']}")
            tab.click("Form")
            tab.field("Name").fill("again")
            second = submit(tab, service)
            shown = json.dumps(second["spec"]).replace(second["id"], first["id"])
            assert shown == json.dumps(first["spec"] | {"name": "again"})
        assert service.fake(allows_code=True, devices=4, online=False).sync().run[-1].env == {
            "TOKEN": "secret"
        }
        tab.page.close()


def test_datasets_are_told_apart_and_a_deleted_one_is_not_replaced(team, as_admin):
    old, new = (team.dataset(TABLE.encode(), name="shop") for _ in range(2))
    tab = as_admin(f"datasets/{old}")
    tab.may_fail_with = ["422"]
    tab.follow("Train on it")
    expect(tab.field("Column to predict")).to_have_value("price")
    labels = tab.field("Dataset").locator("option").all_inner_texts()
    assert labels[:2] == [f"shop …{each[-6:]} (60 rows)" for each in (new, old)]
    tab.field("Column to predict").select_option("colour")
    job_id = submit(tab, team)["id"]
    team.order("cancel", job_id)
    team.call("DELETE", f"/v1/datasets/{old}")

    tab.follow("Run again")
    tab.click("Form")
    expect(tab.card("Settings")).to_contain_text("has been deleted")
    tab.click("Submit")
    expect(tab.field("Dataset")).to_have_accessible_description(re.compile(old))
    tab.field("Dataset").select_option("mnist")
    assert body(tab)["dataset"] == {"name": "mnist"}
    tab.field("Dataset").select_option(new)
    assert body(tab)["dataset"] == {"id": new, "target": "colour"}


def test_a_check_is_about_what_the_form_holds_and_the_workers_there_are(team, as_admin):
    team.fake(devices=2)
    tab = as_admin("submit")
    outcome = tab.card("Settings").get_by_role("status")
    tab.click("Check first")
    expect(outcome).to_contain_text("It can run")
    tab.field("Devices").fill("3")
    expect(outcome).to_be_hidden()
    expect(tab.card("With every default filled in")).to_be_hidden()
    tab.click("Check first")
    expect(outcome).to_contain_text(re.compile("would wait.*needs 3 CPU slots"))
    assert body(tab) == {"dataset": {"name": "synthetic"}, "parallel": {"devices": 3}}


def test_every_field_of_a_comparison_and_of_a_sweep_can_be_set(team, as_admin):
    tab = as_admin("submit")
    tab.may_fail_with = ["422"]
    tab.field("Strategy").select_option("dp")
    tab.field("Learning rate").fill("0.5")
    tab.click("comparison")
    expect(tab.field("Strategy")).to_be_hidden()
    tab.field("Variants").fill('["single", {"strategy": "ddp", "devices": 3}]')
    comparison = submit(tab, team, "comparisons")
    assert "parallel" not in comparison["job"]
    assert [each["parallel"]["devices"] for each in comparison["results"]] == [1, 3]

    tab.page.go_back()
    tab.click("sweep")
    expect(tab.field("Learning rate")).to_be_disabled()
    tab.field("Metric").select_option("val_mae")
    tab.field("Trials").fill("3")
    tab.click("Submit")
    expect(tab.field("Metric")).to_have_accessible_description(re.compile("validation rows"))
    tab.click("JSON")
    job = TINY_JOB | {"dataset": {"name": "synthetic", "validation": 0.2}}
    tab.field("The job as JSON").fill(json.dumps(job | {"max_parallel": 2}))
    expect(tab.field("Trials at a time")).to_have_value("2")
    tab.field("Halving factor").fill("2")
    sweep = submit(tab, team, "sweeps")
    shown = [sweep[name] for name in ("metric", "trial_count", "max_parallel")]
    assert (shown, sweep["halving"]["factor"]) == (["val_mae", 3, 2], 2)
