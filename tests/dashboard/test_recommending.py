"""Trying a ranking model."""

from playwright.sync_api import expect

from tests.support.clicks import clicks, items_in, recommend
from tests.support.uploads import upload


def test_a_ranking_model_is_tried_for_a_user_a_stranger_and_an_item(cluster, open_tab):
    dataset = {"id": upload(cluster, clicks()), "user": "who", "item": "what"}
    job = cluster.run({"dataset": dataset, "epochs": 2})
    tab = open_tab(cluster, f"jobs/{job['id']}")
    tab.follow("Try it")

    def assert_lists(title, role, id_):
        tab.field("Find").select_option(role)
        tab.field("Id").fill(id_)
        tab.click("Recommend")
        (wanted,) = recommend(cluster, job, **{role: [id_]})
        expect(tab.card(title).locator("td.lead")).to_have_text(items_in(wanted))

    assert_lists("Recommended", "users", "5")
    assert_lists("Popular items", "users", "guest")
    assert_lists("Recommended", "items", "item-2")
    expect(tab.card("The same from a shell")).to_contain_text(f"{job['id']}/recommend")
