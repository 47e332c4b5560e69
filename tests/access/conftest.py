from contextlib import ExitStack

import pytest

from tests.service.conftest import Service, meanwhile, refused  # noqa: F401


class Team(Service):
    """A closed service, with scripted workers and callers who have keys."""

    def __init__(self, folder, **settings):
        self._clients = ExitStack()
        super().__init__(folder, keys=True, lease_seconds=600, **settings)

    def __exit__(self, *failure):
        self._clients.close()
        super().__exit__(*failure)

    def calling_with(self, key):
        client = self._clients.enter_context(self.client(key))
        client.key = key
        return client

    def member(self, owner, role="user", **rights):
        return self.calling_with(self.new_key(owner, role, **rights))

    def fake(self, *args, key=None, online=True, **options):
        worker = super().fake(*args, online=False, **options)
        worker.key = key or self.new_key("machines", "worker")
        worker.http.headers["Authorization"] = f"Bearer {worker.key}"
        if online:
            worker.sync()
        return worker


@pytest.fixture(scope="session")
def shared_team(tmp_path_factory):
    with Team(tmp_path_factory.mktemp("team")) as running:
        yield running


@pytest.fixture
def team(shared_team):
    logged_before = len(shared_team.service.output())
    yield shared_team
    shared_team.clear()
    log = shared_team.service.output()[logged_before:]
    assert "Traceback" not in log
    assert "tpk_" not in log
