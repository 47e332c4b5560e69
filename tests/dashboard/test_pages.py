"""What the pages show, on a service with keys whose workers say what the test tells them to."""

import re

from playwright.sync_api import expect

from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, wait_until
from tests.support.fake_worker import epoch, log, started

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
SCRIPT = 'import torch\nprint("ready")'


def trained(team, worker, losses, **fields):
    job_id = team.submit(TINY_JOB | fields)
    assignment = worker.take()
    records = [epoch(number, loss) for number, loss in enumerate(losses, 1)]
    for first in range(0, len(records), 500):
        worker.report(assignment, *records[first : first + 500])
    worker.put_artifact(assignment, "model.safetensors")
    worker.exit(assignment)
    return job_id


def test_a_key_is_asked_for_and_travels_only_in_a_header(team, open_tab):
    job_id = trained(team, team.fake(), [1, 0.5], name="not hers")
    key = team.new_key("alice")
    tab = open_tab(team, f"jobs/{job_id}")
    tab.may_fail_with = ["401", "403"]
    for attempt in ("tpk_wrong", key):
        tab.field("API key").fill(attempt)
        tab.click("Continue")
        if attempt != key:
            expect(tab.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("key")
    assert tab.download("model.safetensors") == b"weights"
    tab.page.reload()
    tab.click("Delete")
    tab.click("Delete job")
    expect(tab.page.get_by_role("alert")).to_contain_text("admin")

    tab.go("submit")
    expect(tab.card("From a shell")).to_contain_text("Bearer $TRAINPORT_API_KEY")
    assert key not in tab.page.content()
    tab.click("Forget key")
    expect(tab.field("API key")).to_be_visible()
    assert tab.page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_markup_stays_text_on_every_page(team, as_admin):
    worker = team.fake(MARKUP)
    dataset_id = team.dataset(f"{MARKUP},y\n{MARKUP},1\nb,2\n".encode(), name=MARKUP)
    job_id = team.submit(TINY_JOB | {"name": MARKUP, "tags": [MARKUP]})
    assignment = worker.take()
    worker.report(assignment, epoch(1), log(f"\x1b[31m{MARKUP}\x1b[0m"))

    tab = as_admin(f"jobs/{job_id}")
    expect(tab.card("Logs").locator("pre")).to_have_text(MARKUP)
    expect(tab.title).to_contain_text(MARKUP)
    pages = ["jobs", f"overlay?jobs={job_id}", "workers", "datasets", f"datasets/{dataset_id}"]
    for path in [f"jobs/{job_id}", *pages, "submit"]:
        tab.go(path)
        expect(tab.page.get_by_role("main")).to_contain_text(MARKUP)
        expect(tab.page.locator("main img")).to_have_count(0)
    # Should a page ever try, the policy stops it.
    refusal = tab.page.evaluate(
        "() => { try { document.body.innerHTML = '' } catch (e) { return e.name } }"
    )
    assert refusal == "TypeError"
    assert "TrustedHTML" in wait_until(lambda: tab.page.title() and tab.faults, "the report").pop()


def test_the_queue_says_why_and_follows_its_jobs(team, as_admin):
    tab = as_admin("jobs")
    expect(tab.page.get_by_text("No jobs yet")).to_be_visible()
    job_id = team.submit(TINY_JOB | {"name": "patient", "tags": ["blue"]})
    expect(tab.row("Queue", "patient")).to_contain_text(
        team.job(job_id)["status_reason"].replace("`", "")
    )
    worker = team.fake(online=False)
    worker.exit(worker.take(), "failed")
    expect(tab.row("History", "patient")).to_contain_text(re.compile("failed.*Scripted"))
    tab.page.get_by_label("Tag").fill("red")
    expect(tab.page.get_by_text("No job matches")).to_be_visible()
    tab.page.get_by_label("Tag").fill("blue")
    tab.click("failed")
    tab.page.reload()
    expect(tab.row("Matching jobs", "patient")).to_be_visible()


def test_epochs_that_are_trained_again_replace_those_drawn(team, as_admin):
    worker = team.fake()
    job_id = team.submit(TINY_JOB)
    first = worker.take()
    worker.report(first, epoch(1, 9))
    worker.put_checkpoint(first, step=1, epoch=1)
    worker.report(first, epoch(2, 8), epoch(3, 7))
    tab = as_admin(f"jobs/{job_id}")
    assert len(tab.points("Loss")) == 3

    worker.exit(first, "crashed")
    worker.report(worker.take(), started(1), epoch(2, 5), epoch(3, 4))
    expect(tab.page.locator("dl")).to_contain_text("4.000")
    assert tab.read_out("Loss", "End", "ArrowLeft") == ["Epoch", "2", "training", "5.000"]
    expect(tab.row("Attempts", "crashed")).to_contain_text("Scripted.")


def test_a_script_gets_charts_as_it_prints_and_shows_its_source(open_tab, tmp_path):
    with Service(tmp_path, allow_code=True) as service:
        worker = service.fake(allows_code=True)
        tab = open_tab(service, f"jobs/{service.submit({'script': {'code': SCRIPT}})}")
        assignment = worker.take()
        expect(tab.card("Script").locator("pre")).to_have_text(SCRIPT)
        expect(tab.card("Loss")).to_be_hidden()
        last = epoch(3)
        last["epoch"] |= dict.fromkeys(["samples", "lr", "samples_per_second"])
        worker.report(assignment, epoch(1), epoch(2), last)
        assert len(tab.points("Loss")) == 3
        last["epoch"]["metrics"] = {"bleu": 31}
        worker.report(assignment, last)
        assert tab.read_out("bleu", "End") == ["Epoch", "3", "bleu", "31.00"]
        assert len(tab.points("Loss")) == 3
        tab.page.close()


def test_ten_thousand_epochs_are_thinned_but_keep_a_spike(team, as_admin):
    losses = [50 if number == 7777 else 1 / number for number in range(1, 10_001)]
    tab = as_admin(f"jobs/{trained(team, team.fake(), losses)}")
    points = tab.points("Loss")
    assert len(points) <= 4 * tab.card("Loss").bounding_box()["width"] < len(losses)
    peak_x = min(points, key=lambda point: point[1])[0]
    assert abs((peak_x - points[0][0]) / (points[-1][0] - points[0][0]) - 0.7777) < 0.001
    assert tab.read_out("Loss", "End")[:2] == ["Epoch", "10,000"]
    assert tab.read_out("Loss", "+", "Home")[:2] == ["Epoch", "7,500"]
    assert sum("/metrics" in url for url in tab.requests) == 10


def test_ticked_jobs_are_overlaid_with_their_differences(team, as_admin):
    worker = team.fake()
    trained(team, worker, [3, 2, 1], name="slow", seed=1)
    trained(team, worker, [2, None], name="bold", seed=1, optimizer={"name": "sgd", "lr": 0.25})
    tab = as_admin("jobs")
    for name in ("slow", "bold"):
        tab.page.get_by_label(f"Overlay {name}").press("Space")
    tab.follow("Overlay 2 jobs")
    expect(tab.curves("Training loss")).to_have_count(2)
    assert tab.read_out("Training loss", "Home") == ["Epoch", "1", "slow", "3.000", "bold", "2.000"]
    cells = tab.card("Differences").get_by_role("cell")
    expect(cells).to_have_text(["optimizer.lr", "0.01", "0.25"])


def test_workers_show_their_devices_and_can_be_drained(team, as_admin):
    tab = as_admin("workers")
    expect(tab.page.get_by_text("No worker has joined")).to_be_visible()
    worker = team.fake("rig", 1, accelerator="cuda", online=False)
    worker.offer["devices"] = [{"name": "imaginary", "memory_bytes": 8 * 2**30}]
    team.submit(TINY_JOB | {"name": "holder"})
    worker.sync(usage=[{"memory_used_bytes": 2 * 2**30, "utilization_percent": 85}])
    expect(tab.card("rig")).to_contain_text(re.compile("cuda:0holder.*85% busy2.0 GiB of 8.0 GiB"))
    tab.click("Drain")
    expect(tab.card("rig")).to_contain_text("draining")


def test_no_page_is_wider_than_a_phone_and_the_theme_can_be_chosen(team, as_admin):
    word = "w" * 200
    job_id = trained(team, team.fake(word[:60]), [2, 1], name=word, tags=[word])
    tab = as_admin("", viewport={"width": 360, "height": 700}, color_scheme="dark")
    pages = ["jobs", f"jobs/{job_id}", f"overlay?jobs={job_id}", "experiments", "datasets"]
    for path in [*pages, "workers", "submit"]:
        tab.go(path)
        expect(tab.page.locator("main .card").first).to_be_visible()
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 360, path

    ground = "getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/)[0]"
    assert int(tab.page.evaluate(ground)) < 50
    tab.click("Theme: auto")
    tab.page.reload()
    assert int(tab.page.evaluate(ground)) > 200


def test_a_page_waits_out_a_restart_and_names_what_is_missing(open_tab, tmp_path):
    with Service(tmp_path) as service:
        tab = open_tab(service, f"jobs/{service.submit(TINY_JOB)}")
        tab.may_fail_with = ["net::", "404", "503"]
        expect(tab.title).to_contain_text("queued")
        service.service.stop()
        outage = tab.page.get_by_text("The service does not answer")
        expect(outage).to_be_visible()
        service.start_service()
        service.order("cancel", tab.resource_id)
        expect(tab.title).to_contain_text("cancelled")
        expect(outage).to_be_hidden()
        tab.go("jobs/job_0")
        expect(tab.page.get_by_role("main")).to_contain_text(re.compile("Not found.*job_0"))
