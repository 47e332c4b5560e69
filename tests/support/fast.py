"""`pytest --fast` skips each test at the moment that it, or a fixture of it, starts a program.

Starting programs is where the suite's time goes, and so there is no list of slow tests to keep.
"""

import subprocess

import pytest

_REASON = "it starts a program"


class Fast:
    def __init__(self):
        self._patch = pytest.MonkeyPatch()
        self._tried = False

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
