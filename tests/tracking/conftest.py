import pytest


@pytest.fixture
def service(shared):
    """The module's own `shared` service, emptied after each test."""
    yield shared
    shared.clear()
