"""A script that counts only steps, and tells other things at each."""

import re

import pytest
from playwright.sync_api import expect

from tests.service.conftest import Service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("script"), allow_code=True, lease_seconds=600) as running:
        yield running


def point(step, loss=None, val_loss=None, **metrics):
    fields = {"step": step, "epoch": 0, "loss": loss, "lr": None, "val_loss": val_loss}
    return {"type": "step", "point": fields | {"metrics": metrics}}


def progressed(step, loss):
    return {"type": "progress", "progress": {"epoch": 0, "epochs": 0, "step": step, "loss": loss}}


def test_its_curves_are_drawn_without_gaps_and_take_late_values(service, open_tab):
    worker = service.fake(allows_code=True)
    tab = open_tab(service, f"jobs/{service.submit({'script': {'code': 'pass'}})}")
    assignment, summary = worker.take(), tab.page.locator("dl")
    worker.report(assignment, point(0, 9), point(5, reward=1), point(10, 8), progressed(10, 8))
    expect(summary).to_contain_text(re.compile("Step10.*8.000step 10"))
    assert tab.curves("Loss").first.get_attribute("d").count("M") == 1
    assert tab.read_out("Loss", "Home") == ["Step", "0", "training", "9.000"]

    worker.report(assignment, point(0, val_loss=3, reward=2), point(20, 7), progressed(20, 7))
    expect(summary).to_contain_text(re.compile("Step20.*3.000step 0"))
    assert [len(tab.points(chart)) for chart in ("Loss", "reward")] == [3, 2]
    expect(tab.curves("Loss")).to_have_count(2)
