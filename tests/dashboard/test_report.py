"""A job's report, drawn."""

from playwright.sync_api import expect

from tests.support.uploads import coloured_images, houses, upload, zipped


def test_classes_are_drawn_with_their_confusion_and_pictures(cluster, open_tab):
    dataset = {"id": upload(cluster, zipped(coloured_images(12))), "validation": 0.5}
    job = cluster.run({"dataset": dataset, "model": "linear", "epochs": 1, "seed": 1})
    report = cluster.call("GET", f"/v1/jobs/{job['id']}/report").json()
    tab = open_tab(cluster, f"jobs/{job['id']}")
    tab.follow("Report")
    counts = [str(rows) for line in report["confusion"]["matrix"] for rows in line]
    expect(tab.card("Confusion").locator("tbody td")).to_have_text(counts)
    expect(tab.card("Classes").locator("td.lead")).to_have_text(["blue", "green", "red"])
    picture = tab.card("Worst rows").get_by_role("img").first
    expect(picture).to_have_attribute("alt", report["worst"][0]["file"])
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") >= 20


def test_residuals_are_drawn_for_another_upload_whose_cells_stay_text(cluster, open_tab):
    job = cluster.run({"dataset": {"id": upload(cluster, houses(200)), "target": "price"}})
    other = upload(cluster, [row | {"town": "<b>Aue</b>"} for row in houses(33, seed=1)])
    tab = open_tab(cluster, f"jobs/{job['id']}/report")
    expect(tab.card("Rows by actual less predicted").locator("rect")).to_have_count(30)
    tab.field("Rows to score").select_option(other)
    tab.click("Evaluate")
    expect(tab.card("Worst rows")).to_contain_text("<b>Aue</b>")
    dots = tab.card("Predicted (up) against actual (across)").locator("path.dots")
    assert dots.get_attribute("d").count("M") == 33
