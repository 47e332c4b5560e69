"""A dry run's memory in the form, and an import by URL."""

import re

from playwright.sync_api import expect

from tests.memory.test_placing import GB, profile_of


def test_the_form_shows_the_estimate_and_the_advice(team, as_admin):
    worker = team.fake(accelerator="cuda", online=False, memory_bytes=64 * GB)
    worker.offer["devices"] = [{"name": "imaginary", "memory_bytes": 24 * GB}] * 4
    worker.sync()
    tab = as_admin("submit")
    tab.click("JSON")
    tab.field("The job as JSON").fill('{"model": "mlp", "dataset": "synthetic", "epochs": 19}')
    tab.click("Check first")
    worker.answer(worker.take_call(), profile_of(3, 0.01).model_dump_json().encode())
    card = tab.card("Memory on each device")
    expect(card).to_contain_text(re.compile("of 24.0 GBWeights12.0 GB.*Optimizer24.0 GB"))
    expect(card.locator("li").first).to_contain_text("fsdp and parallel.devices to 4")
    expect(tab.page.get_by_role("main")).to_contain_text("unlikely to fit in memory")


def test_a_url_is_sent_in_place_of_a_file_and_its_refusal_is_shown(as_admin):
    tab = as_admin("datasets")
    tab.may_fail_with = {"403"}
    tab.field("Or import from a URL").fill("s3://lab/prices.csv")
    tab.click("Upload")
    expect(tab.card("Upload")).to_contain_text("--allow-source")
