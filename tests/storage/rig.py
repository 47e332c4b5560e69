"""A real service, on disk or on a bucket, whose large files all pass one proxy."""

import asyncio
import hashlib
import random
from contextlib import ExitStack, contextmanager

from tests.service.conftest import Service
from tests.support.cluster import TINY_JOB, wait_until
from tests.support.proxy import FlakyProxy
from trainport.protocol import StoredFile
from trainport.transfers import PIECE_BYTES
from trainport_worker.agent.client import ServiceClient

API_KEY = "tpk_for-the-service-alone"
LARGE = random.Random(0).randbytes(2**20 + 1) * (2 * PIECE_BYTES // 2**20 + 1)
"""Three pieces, no two alike."""


class Rig(ExitStack):
    def __init__(self, folder, seaweed):
        super().__init__()
        self.folder, self.seaweed = folder, seaweed
        settings = {"lease_seconds": 600}
        if seaweed:
            self.place = seaweed.new_place()
            self.proxy = self.enter_context(FlakyProxy(seaweed.port))
            settings |= {"env": seaweed.env(self.proxy.url), "storage": self.place}
        self.service = self.enter_context(Service(folder, **settings))
        self.service_proxy = self.enter_context(FlakyProxy(self.service.http.base_url.port))
        if not seaweed:
            self.proxy = self.service_proxy
        self.large = folder / "large"
        self.large.write_bytes(LARGE)

    @contextmanager
    def one_test(self):
        """Whatever it does, it leaves nothing stored once its jobs are deleted."""
        self.proxy.bytes_passed = self.service_proxy.bytes_passed = 0
        yield
        self.proxy.watch = self.service_proxy.watch = lambda chunk: chunk
        while self.service.workers:
            self.service.workers.pop().stop()
        self.service.clear()
        wait_until(lambda: not self.stored(), "the removal of all files", 30)

    def stored(self):
        """Whole or not."""
        found = self.service.files()
        if self.seaweed:
            found += [*self.seaweed.files(self.place), *self.seaweed.unfinished(self.place)]
        return found

    def begin(self):
        self.worker = self.service.fake()
        self.job_id = self.service.submit(TINY_JOB)
        self.assignment = self.worker.take()
        self.url = f"/v1/workers/assignments/{self.assignment.id}"

    def as_worker(self, method, *arguments, **options):
        async def call():
            client = ServiceClient(self.service_proxy.url, API_KEY)
            try:
                return await getattr(client, method)(*arguments, **options)
            finally:
                await client.close()

        return asyncio.run(call())

    def send_large(self, **options):
        self.as_worker("upload", f"{self.url}/artifacts/large", self.large, **options)

    def has_large(self):
        return self.service.artifact(self.job_id, "large") == LARGE

    def large_checkpoint(self):
        """As the next attempt is offered it."""
        self.as_worker("upload", f"{self.url}/checkpoint", self.large, epoch=0, step=1)
        self.worker.exit(self.assignment, "stopped")
        (part,) = self.worker.take().checkpoints[0].parts
        assert part == StoredFile(url=part.url, sha256=sha256(LARGE), size_bytes=len(LARGE))
        return part

    def once_past(self, size_bytes, action):
        """Have the proxy call `action` on one large chunk, once that much more has passed."""
        mark, done = self.proxy.bytes_passed + size_bytes, []

        def watch(chunk):
            if self.proxy.bytes_passed < mark or len(chunk) < 4096 or done:
                return chunk
            done.append(True)
            return action(chunk) or chunk

        self.proxy.watch = watch
        return done

    def overwrite_only_file(self, content):
        if self.seaweed:
            (key,) = self.seaweed.files(self.place).values()
            self.seaweed.overwrite(key, content)
        else:
            (path,) = self.service.files()
            path.unlink() if content is None else path.write_bytes(content)


def sha256(content):
    return hashlib.sha256(content).hexdigest()
