"""The queue's own tests once more, on PostgreSQL."""

import pytest
from hypothesis import settings

from tests.service import test_queue_invariants
from tests.service.test_time import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("on_postgres")


class Queue(test_queue_invariants.Queue):
    def __init__(self):
        super().__init__()
        assert self.bench.database.writer.name == "postgresql"


TestQueue = Queue.TestCase
TestQueue.settings = settings(test_queue_invariants.TestQueue.settings, max_examples=4)
