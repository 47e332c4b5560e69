import importlib
import os
import pkgutil

import pytest

from tests.support.cluster import Cluster
from tests.support.fast import Fast

# For the processes that tests start: many share few cores, and each imports the same source.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

PACKAGES = ("trainport", "trainport_service", "trainport_worker")
RUN_ON_IMPORT = (".__main__", ".migrations.env", ".sitecustomize")
IMPORT_MLFLOW = (".mirror.fields", ".mirror.runs")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip the tests that start a program")


def pytest_configure(config):
    if config.getoption("fast"):
        config.pluginmanager.register(Fast())


def pytest_collection_finish(session):
    """Hypothesis mixes in the literals of those of our modules that are imported. With all of them
    imported, a seeded test draws the same examples alone as after any other test.
    """
    draws_examples = any(item.get_closest_marker("hypothesis") for item in session.items)
    if draws_examples and not session.config.getoption("fast"):
        for name in PACKAGES:
            for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
                if not module.name.endswith(RUN_ON_IMPORT + IMPORT_MLFLOW):
                    importlib.import_module(module.name)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A service and one worker with three CPU slots. Tests leave no job of theirs running."""
    with Cluster(tmp_path_factory.mktemp("cluster"), allow_code=True) as running:
        running.add_worker(allow_code=True, env={"HF_TOKEN": "the-operators-token"})
        yield running
