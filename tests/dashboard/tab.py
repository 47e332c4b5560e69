"""A browser tab that notes whatever the dashboard must never do."""

import json
import re

from playwright.sync_api import expect

PATIENCE_MILLISECONDS = 60_000
expect.set_options(timeout=PATIENCE_MILLISECONDS)


class Tab:
    def __init__(self, page, url, key=None):
        self.page, self.url = page, url
        self.faults, self.requests, self.posts = [], [], []
        # Chromium logs each failed request as an error. A test that causes one names it here.
        self.may_fail_with = []
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        page.on("console", self._note_message)  # Violations of the policy come this way too.
        page.on("pageerror", self.faults.append)
        page.on("request", self._note_request)
        if key:
            page.add_init_script(f"sessionStorage.setItem('trainport.key', {json.dumps(key)})")

    def _note_message(self, message):
        failure = re.match(r"Failed to load resource: .*?(\d{3}|net::)", message.text)
        if message.type == "error" and not (failure and failure[1] in self.may_fail_with):
            self.faults.append(message.text)

    def _note_request(self, request):
        self.requests.append(request.url)
        if request.method == "POST":
            self.posts.append(request.url)
        is_own = request.url.removeprefix("blob:").startswith((f"{self.url}/", "data:"))
        if not is_own or "tpk_" in request.url:
            self.faults.append(f"a request to {request.url}")

    def go(self, path):
        self.page.goto(f"{self.url}/#/{path}")

    @property
    def title(self):
        return self.page.get_by_role("heading", level=1)

    @property
    def resource_id(self):
        return self.page.url.rpartition("/")[2]

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def row(self, card, text):
        return self.card(card).locator("tbody", has_text=text)

    def field(self, label):
        return self.page.locator(f"label:has(> span:text-is('{label}')) > :not(span)")

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def follow(self, name):
        self.page.get_by_role("main").get_by_role("link", name=name, exact=True).click()

    def curves(self, chart):
        return self.card(chart).locator("path.line")

    def points(self, chart):
        """Of the chart's first curve, in pixels."""
        path = self.curves(chart).first.get_attribute("d")
        return [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([\d.-]+)", path)]

    def read_out(self, chart, *keys):
        """What the chart tells the keyboard after these keys."""
        for key in keys:
            self.card(chart).get_by_role("group").press(key)
        return self.card(chart).get_by_role("status").inner_text().split()

    def download(self, name):
        with self.page.expect_download() as saving:
            self.click(name)
        return saving.value.path().read_bytes()
