import os

import pytest

from tests.access.conftest import shared_team, team  # noqa: F401
from tests.dashboard.tab import Tab
from tests.support.browser import chromium, find_chromium


# Not for the session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed.")
    with chromium() as running:
        yield running


@pytest.fixture
def open_tab(browser):
    """Opens the dashboard of a service. The test fails if the tab has seen any fault."""
    tabs = []

    def open_one(service, path="", key=None, **options):
        tabs.append(Tab(browser.new_page(**options), service.url, key))
        tabs[-1].go(path)
        return tabs[-1]

    yield open_one
    for tab in tabs:
        tab.page.close()
        assert tab.faults == []


@pytest.fixture
def as_admin(team, open_tab):  # noqa: F811
    """For a service with keys and scripted workers. The tab closes before that is cleared."""
    return lambda path, **options: open_tab(team, path, team.admin_key, **options)
