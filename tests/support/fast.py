"""`pytest --fast` skips each test at the moment that it, or a fixture of it, starts a program.

Starting programs is where the suite's time goes, and so there is no list of slow tests to keep.
It also skips the property tests, which draw hundreds of examples.
"""

import subprocess

import pytest

_REASON = "it starts a program"


class Fast:
    def __init__(self):
        self._patch = pytest.MonkeyPatch()
        self._tried = False

    def pytest_configure(self, config):
        # A test that is stopped halfway may leave a socket open or a coroutine unawaited.
        config.addinivalue_line("filterwarnings", "ignore::pytest.PytestUnraisableExceptionWarning")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        for item in items:
            if item.get_closest_marker("hypothesis"):
                item.add_marker(pytest.mark.skip("it is a property test"))
            elif "browser" in item.fixturenames:  # Stopped halfway, it leaves a loop running.
                item.add_marker(pytest.mark.skip(_REASON))

    def pytest_collection_finish(self):
        self._patch.setattr(subprocess.Popen, "__init__", self._refuse)

    def _refuse(self, *_, **__):
        self._tried = True
        pytest.skip(_REASON)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        self._tried = False
        try:
            return (yield)
        finally:
            if self._tried:  # A thread, a task or the code under test may have caught the skip.
                pytest.skip(_REASON)

    def pytest_sessionfinish(self):
        self._patch.undo()
