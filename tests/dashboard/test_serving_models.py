"""From a job's page to an endpoint, and trying a row, an image and a chat, on a real worker."""

import re

from playwright.sync_api import expect

from tests.dashboard.test_pages import MARKUP
from tests.support.hub import repository
from tests.support.language import SYSTEM, as_lines, orders, user, write_language_model
from tests.support.uploads import COLOURS, coloured_images, houses, predict, upload, zipped


def serve(tab, job, name):
    tab.go(f"jobs/{job['id']}")
    tab.click("Serve")
    tab.field("Name").fill(name)
    tab.click("Make it live")
    expect(tab.title).to_contain_text(name)


def test_an_endpoint_is_made_tried_rolled_back_and_deleted(cluster, open_tab):
    dataset = {"id": upload(cluster, houses(60)), "target": "price"}
    first, second = (
        cluster.run({"dataset": dataset, "epochs": epochs, "name": name})
        for epochs, name in [(1, "first"), (5, MARKUP)]
    )
    tab = open_tab(cluster)
    serve(tab, first, "prices.eu")
    serve(tab, second, "prices.eu")
    expect(tab.row("Versions", MARKUP)).to_contain_text("live")
    tab.go("endpoints")
    expect(tab.row("Served models", "prices.eu")).to_contain_text(re.compile("ready2.*CPU"))

    tab.follow("prices.eu")
    tab.click("Roll back to version 1")
    tab.click("Roll back")
    expect(tab.row("Versions", "first")).to_contain_text("live")
    tab.follow("Try it")
    tab.field("area").fill("120")
    tab.field("town").fill("Bonn")
    tab.click("Predict")
    blank = dict.fromkeys(first["spec"]["dataset"]["features"])
    (wanted,) = predict(cluster, first, [blank | {"area": 120, "town": "Bonn"}])
    expect(tab.page.locator("dl")).to_contain_text(f"{wanted['prediction']:,.0f}")
    expect(tab.page.locator("dl")).to_contain_text("by version 1")
    expect(tab.card("The same from a shell")).to_contain_text("/v1/endpoints/prices.eu/predict")

    tab.follow("The endpoint")
    tab.click("Delete")
    tab.click("Delete endpoint")
    expect(tab.title).to_have_text("Endpoints")
    assert cluster.http.get("/v1/endpoints/prices.eu").status_code == 404


def test_an_image_is_tried_and_a_refusal_is_shown(cluster, open_tab):
    images = coloured_images(30)
    job = cluster.run({"dataset": upload(cluster, zipped(images)), "epochs": 1})
    tab = open_tab(cluster, f"jobs/{job['id']}")
    tab.may_fail_with = ["422"]
    tab.follow("Try it")

    def ask(content):
        file = {"name": "a.png", "mimeType": "image/png", "buffer": content}
        tab.field("An image").set_input_files(file)
        tab.click("Predict")

    ask(b"no image")
    expect(tab.page.get_by_role("main")).to_contain_text("This is not an image.")
    ask(next(iter(images.values())))
    expect(tab.page.get_by_role("img", name="The chosen image")).to_be_visible()
    expect(tab.card("Classes").locator("tbody")).to_have_count(len(COLOURS))


def test_a_chat_has_the_base_models_answer_beside_the_tuned_ones(cluster, open_tab):
    write_language_model(repository(cluster, "for-dashboard"))
    model = {"name": "huggingface", "repo": "tests/for-dashboard", "lora": True}
    quickly = {"optimizer": {"lr": 0.01}, "epochs": 12, "precision": "fp32", "seed": 1}
    dataset = {"id": upload(cluster, as_lines(orders(64))), "validation": 0}
    job = cluster.run({"model": model, "dataset": dataset} | quickly)
    tab = open_tab(cluster, f"try?job={job['id']}")
    tab.field("System prompt").fill(SYSTEM["content"])
    tab.field("Most tokens").fill("12")
    tab.field("Message").fill("table 3 wants rice")
    tab.field("Message").press("Enter")

    tuned, base = (tab.card(title).locator(".turn p") for title in ("Tuned model", "Base model"))
    expect(tuned).to_have_text(["table 3 wants rice", "one rice with pleasure"])
    expect(base).to_have_count(2)
    asked = [{"messages": [SYSTEM, user("table 3 wants rice")]}]
    (wanted,) = predict(cluster, job, asked, base=True, max_tokens=12)
    assert base.last.text_content() == wanted["prediction"] != tuned.last.text_content()

    tab.field("Message").fill(MARKUP[:60])
    tab.click("Send")
    expect(tuned).to_have_count(4)
    expect(base).to_have_count(4)
    expect(tuned.nth(2)).to_have_text(MARKUP[:60])
    tab.click("New chat")
    expect(tuned).to_have_count(0)
