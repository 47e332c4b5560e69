from functools import partial

import pytest

from tests.cli.commands import call


@pytest.fixture
def trainport(cluster):
    return partial(call, env={"TRAINPORT_URL": cluster.url})
