import os

import pytest

from tests.storage.rig import Rig
from tests.support.seaweed import HOW_TO_INSTALL, Seaweed, find_program


@pytest.fixture(scope="session")
def seaweed():
    if find_program() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(HOW_TO_INSTALL)
    with Seaweed() as server:
        yield server


@pytest.fixture(scope="session")
def shared_on_disk(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("on-disk"), None) as rig:
        yield rig


@pytest.fixture(scope="session")
def shared_in_bucket(tmp_path_factory, seaweed):
    with Rig(tmp_path_factory.mktemp("in-bucket"), seaweed) as rig:
        yield rig


@pytest.fixture
def on_disk(shared_on_disk):
    with shared_on_disk.one_test():
        yield shared_on_disk


@pytest.fixture
def in_bucket(shared_in_bucket):
    with shared_in_bucket.one_test():
        yield shared_in_bucket


@pytest.fixture(params=["on_disk", "in_bucket"])
def rig(request):
    return request.getfixturevalue(request.param)
