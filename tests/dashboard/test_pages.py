"""What the pages show, on a service with keys whose workers say what the test tells them to."""

import io
import re
import zipfile

from playwright.sync_api import expect

from tests.groups.scripted import post, sweep_of, train_all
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
    tab.may_fail_with = ["401"]
    for attempt in ("tpk_wrong", key):
        tab.field("API key").fill(attempt)
        tab.click("Continue")
        if attempt != key:
            expect(tab.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("key")
    assert tab.download("model.safetensors") == b"weights"
    tab.page.reload()
    expect(tab.page.get_by_role("banner")).to_contain_text("alice (user)")
    expect(tab.page.locator(".heading .actions > *")).to_have_text(
        ["Report", "Try it", "Run again"]
    )
    tab.go("workers")
    expect(tab.card("fake")).to_be_visible()
    expect(tab.card("fake").get_by_role("button")).to_have_count(0)
    own = team.calling_with(key).post("/v1/jobs", json=TINY_JOB).json()["id"]
    tab.go(f"jobs/{own}")
    expect(tab.page.locator(".heading .actions > *")).to_have_text(["Pause", "Run again", "Cancel"])

    with tab.page.expect_popup() as opening:
        tab.page.evaluate("open(location.href)")  # The new tab has a copy of the key.
    other = opening.value
    expect(other.get_by_role("banner")).to_contain_text("alice")
    tab.go("submit")
    expect(tab.card("From a shell")).to_contain_text("Bearer $TRAINPORT_API_KEY")
    assert key not in tab.page.content()
    tab.click("Forget key")
    expect(tab.field("API key")).to_be_visible()
    expect(other.get_by_label("API key")).to_be_visible()
    for page in (tab.page, other):
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    other.close()


def test_nothing_outlives_its_page(team, as_admin):
    worker = team.fake()
    first, second = (trained(team, worker, [1], name=name) for name in ("first", "second"))
    tab = as_admin(f"jobs/{first}")
    tab.may_fail_with = ["409"]
    tab.click("Delete")
    tab.go(f"jobs/{second}")
    expect(tab.title).to_contain_text("second")
    expect(tab.page.get_by_role("dialog")).to_have_count(0)

    # Replies that come once the page has been left neither show an error nor lead away.
    held = []
    tab.page.route(
        "**/v1/jobs/*",
        lambda route: held.append(route) if route.request.method == "DELETE" else route.fallback(),
    )
    refusal = {"status": 409, "json": {"detail": "Too late."}}
    for answer in (lambda route: route.fulfill(**refusal), lambda route: route.fallback()):
        tab.go(f"jobs/{second}")
        tab.click("Delete")
        tab.click("Delete job")
        wait_until(lambda: tab.page.title() and held, "the request")
        tab.go("workers")
        with tab.page.expect_response(lambda reply: reply.request.method == "DELETE"):
            answer(held.pop())
        tab.page.wait_for_event("requestfinished", lambda sent: sent.method == "GET")
        expect(tab.title).to_have_text("Workers")
        expect(tab.page.get_by_role("alert")).to_be_empty()
    assert [job["id"] for job in team.get("/v1/jobs")["data"]] == [first]


def test_a_double_click_acts_once(team, as_admin):
    job_id = team.submit(TINY_JOB)
    team.order("pause", job_id)
    tab = as_admin(f"jobs/{job_id}")
    tab.click("Resume")
    pause = tab.page.get_by_role("button", name="Pause")
    pause.dispatch_event("click", {"detail": 2})  # However late the second click comes.
    tab.click("Cancel")
    tab.click("Cancel job")
    expect(tab.title).to_contain_text("cancelled")
    assert [url.rpartition("/")[2] for url in tab.posts] == ["resume", "cancel"]


def test_a_long_list_is_searched_and_sorted_and_back_finds_the_place(team, as_admin):
    worker = team.fake(devices=1)
    for name, val_loss in [("Élan", 0.5), ("best", 0.25), ("unvalidated", None)]:
        team.submit(TINY_JOB | {"name": name})
        assignment = worker.take()
        worker.report(
            assignment, epoch(1, 1, val_loss, val_accuracy=0.99996), epoch(2, 1, val_loss)
        )
        worker.put_artifact(assignment, "model.safetensors")
        worker.exit(assignment)
    for number in range(55):
        fields = {"name": f"waits {number}", "priority": int(number == 53)}
        team.submit(TINY_JOB | fields | {"parallel": {"devices": 2}})
    tab = as_admin("jobs")
    queue, history = (tab.card(name).locator(".lead > a") for name in ("Queue", "History"))
    expect(queue).to_have_text(["waits 53", *(f"waits {number}" for number in range(49))])
    tab.click("Show more")
    expect(queue).to_have_count(55)
    tab.click("Validation loss")
    expect(history).to_have_text(["best", "Élan", "unvalidated"])
    expect(tab.row("History", "Élan")).to_contain_text("0.5000")

    history.first.scroll_into_view_if_needed()
    place = tab.page.evaluate("scrollY")
    history.first.click()
    expect(tab.row("Downloads", "Best weights: epoch 1")).to_contain_text("model.safetensors")
    expect(tab.page.locator("dl")).to_contain_text("0.999960")
    assert tab.page.evaluate("scrollY") == 0 < place
    tab.page.go_back()
    expect(queue).to_have_count(55)
    wait_until(lambda: tab.page.evaluate("scrollY") == place, "the place")
    tab.page.get_by_label("Search name or id").fill("éLA")
    expect(tab.page.locator(".lead > a")).to_have_text(["Élan"])


def test_a_log_shows_its_last_lines_to_a_reader_who_has_scrolled_up(team, as_admin):
    worker = team.fake()
    tab = as_admin(f"jobs/{team.submit(TINY_JOB)}")
    assignment, box = worker.take(), tab.card("Logs").locator("pre")
    worker.report(assignment, log("early\n" * 100))
    expect(box).to_contain_text("early")
    box.evaluate("box => new Promise(done => requestAnimationFrame(() => done(box.scrollTop = 0)))")
    worker.report(assignment, log("the end"))
    worker.exit(assignment)
    expect(box).to_contain_text("the end")
    assert box.evaluate("box => box.scrollTop") == 0


def test_a_trial_that_is_resumed_after_its_sweep_shows_as_it_stands(team, as_admin):
    worker = team.fake(devices=1)
    path = post(team, "sweep", sweep_of([0.1, 0.9999], halving=True, max_parallel=1))
    train_all(worker)
    ended = team.get(path)
    team.order("resume", ended["trials"][1]["job_id"])
    assignment = worker.take()
    tab = as_admin(path.removeprefix("/v1/"))
    trial = tab.row("Trials", "Trial 2").get_by_role("cell")
    expect(trial.nth(2)).to_have_text("running")
    worker.report(assignment, epoch(5, val_loss=0.001))
    worker.exit(assignment)
    expect(trial).to_have_text(["Trial 2", "0.001000", "succeeded", "0.9999", "5"])
    assert team.get(path)["best"] == ended["best"]


def test_outliers_are_told_from_an_ordinary_curve(as_admin):
    usual_range = (
        "async values => (await import('./dashboard/charts/scales.js')).usualRange(values)"
    )
    cases = [
        ([2.3, 0.9, 0.5, 0.4, 0.35], [0.35, 2.3]),
        ([0.9, 0.5, 4000, 0.4], [0.4, 0.9]),
        ([0.9, 0.5, 0.4, 1e3, 1e9, 1e30], [0.4, 0.9]),
        ([0.97, 0.98, 0.1, 0.99], [0.97, 0.99]),
        ([1000, 1001, 1002, 2000, 2001, 2002], [1000, 2002]),
        ([1, 1, 1, 5], [1, 5]),
        ([7], [7, 7]),
    ]
    page = as_admin("experiments").page
    assert [(values, page.evaluate(usual_range, values)) for values, _ in cases] == cases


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
        for name in ("model.pt", "plots/loss.png"):
            worker.put_artifact(assignment, name)
        with zipfile.ZipFile(io.BytesIO(tab.download("All files"))) as archive:
            assert archive.namelist() == ["model.pt", "plots/loss.png"]
        tab.page.close()


def test_ten_thousand_epochs_are_thinned_but_keep_a_spike(team, as_admin):
    losses = [50 if number == 7777 else 1 / number for number in range(1, 10_001)]
    tab = as_admin(f"jobs/{trained(team, team.fake(), losses)}")
    expect(tab.card("Loss").locator(".outlier")).to_have_count(1)
    heights = [y for _, y in tab.points("Loss")]
    assert heights[0] < (min(heights) + max(heights)) / 2, "the spike has flattened the curve"
    tab.click("Fit outliers")
    expect(tab.card("Loss").locator(".outlier")).to_have_count(0)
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


def test_workers_show_their_devices_and_problems_and_can_be_drained(team, as_admin):
    tab = as_admin("workers")
    expect(tab.page.get_by_text("No worker has joined")).to_be_visible()
    worker = team.fake("rig", 1, accelerator="cuda", online=False)
    worker.offer["devices"] = [{"name": "imaginary", "memory_bytes": 8 * 2**30}]
    team.submit(TINY_JOB | {"name": "holder"})
    worker.sync(usage=[{"memory_used_bytes": 2 * 2**30, "utilization_percent": 85}])
    expect(tab.card("rig")).to_contain_text(re.compile("cuda:0holder.*85% busy2.0 GiB of 8.0 GiB"))
    worker.offer["problems"] = [
        {"code": "device_unusable", "message": "It fell off the bus.", "device": "cuda:0"},
        {"code": "disk_full", "message": "Free some space."},
    ]
    worker.sync()
    expect(tab.card("rig").locator(".device")).to_contain_text("It fell off the bus.")
    expect(tab.card("rig").locator(".notice")).to_have_text(re.compile("disk_full.*Free some"))
    tab.click("Drain")
    expect(tab.card("rig")).to_contain_text("draining")


def test_no_page_is_wider_than_a_phone_and_the_theme_can_be_chosen(team, as_admin):
    word = "w" * 200
    job_id = trained(team, team.fake(word[:60]), [2, 1], name=word, tags=[word])
    tab = as_admin("", viewport={"width": 360, "height": 700}, color_scheme="dark")
    pages = ["jobs", f"jobs/{job_id}", f"overlay?jobs={job_id}", "experiments", "datasets"]
    for path in [*pages, "workers", f"submit?from={job_id}", "submit?kind=sweeps"]:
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
