"""A cluster that can be harmed: two workers, a submitter and readers, each behind a proxy."""

import threading
import time
from contextlib import ExitStack, suppress

import psutil

from tests.chaos.jobs import MOST_DEVICES, draw_job
from tests.support.cluster import Cluster, is_alive, ranks_of, wait_until
from tests.support.fake_gpus import FakeGpus
from tests.support.proxy import FlakyProxy
from tests.support.seaweed import Seaweed
from tests.support.small_disk import small_disk
from trainport import Client
from trainport.resources import ENDED

LEASE_SECONDS = 3
_PATIENCE_SECONDS = 60


class Lab(ExitStack):
    def __init__(self, folder, job_random, on_s3=False):
        super().__init__()
        self.folder = folder
        self.temporary_dir = folder / "tmp"
        self.specs = {}
        """The acknowledged jobs, by id."""
        self.streamed = {}
        """The events that each job's reader got live."""
        self.doomed = set()
        """The workers that have been signalled to end, and are yet to be started again."""
        self.disks, self.gpus = {}, {}
        """By worker. A disk is None where this account may not mount one."""
        self.seaweed = self.place = None
        self._on_s3 = on_s3
        self._job_random = job_random
        self._readers = {}
        self._thaws = []

    def start(self):
        self.temporary_dir.mkdir()
        env = {"TMPDIR": str(self.temporary_dir)}
        disks = {name: self.enter_context(small_disk(self.folder / name, 200)) for name in "ab"}
        service = {"env": env, "lease_seconds": LEASE_SECONDS}
        if self._on_s3:
            self.seaweed = self.enter_context(Seaweed())
            self.place = self.seaweed.new_place()
            self.bucket_proxy = self.enter_context(FlakyProxy(self.seaweed.port))
            service |= {"env": env | self.seaweed.env(self.bucket_proxy.url), "storage": self.place}
        self.cluster = self.enter_context(Cluster(self.folder, **service))
        port = int(self.cluster.service.settings["port"])
        self.worker_proxy, self.submitter_proxy, self.reader_proxy = (
            self.enter_context(FlakyProxy(port)) for _ in range(3)
        )
        patience = {"retry_seconds": _PATIENCE_SECONDS, "reconnect_seconds": _PATIENCE_SECONDS}
        self.submitter = self.enter_context(Client(self.submitter_proxy.url, **patience))
        self._reader = self.enter_context(Client(self.reader_proxy.url, **patience))
        for name, disk in disks.items():
            gpus = FakeGpus(self.folder / f"{name}-gpus", MOST_DEVICES)
            options = {"url": self.worker_proxy.url, "wait": False} | gpus.options(env)
            if name == "a":
                options["prefix"].insert(-1, "tests.chaos.in_pieces")
            worker = self.cluster.add_worker(name, **options)
            self.disks[worker], self.gpus[worker] = disk, gpus
        self.callback(self._await_thaws)
        self.await_calm()

    def submit(self):
        spec = draw_job(self._job_random, len(self.specs))
        job_id = self.submitter.submit(spec, idempotency_key=spec["name"]).id
        self.specs[job_id], self.streamed[job_id] = spec, []
        self._readers[job_id] = threading.Thread(target=self._read, args=[job_id], daemon=True)
        self._readers[job_id].start()

    def unfinished(self):
        return [job_id for job_id, reader in self._readers.items() if reader.is_alive()]

    def busy_workers(self):
        return [w for w in self.cluster.workers if w not in self.doomed and ranks_of(w)]

    def ranks(self):
        return [rank for worker in self.cluster.workers for rank in ranks_of(worker)]

    def shown(self, worker):
        """The worker as the service lists it."""
        return next(w for w in self.submitter.workers() if w.name == worker.settings["name"])

    def freeze(self, process, seconds):
        """Returns at once, so that other faults strike meanwhile."""
        process.suspend()
        self._thaws.append(threading.Timer(seconds, thaw, [process]))
        self._thaws[-1].start()

    def restart_workers(self):
        """Do what a process supervisor would. Only a fault may end a program."""
        service = self.cluster.service
        assert service.process.poll() is None, f"the service exited:\n{service.output()}"
        for worker in self.cluster.workers:
            if (code := worker.process.poll()) is not None:
                expected = worker in self.doomed and code in (0, -9)
                assert expected, f"a worker exited with {code}:\n{worker.output()}"
                self.doomed.remove(worker)
                worker.start()

    def await_calm(self):
        self._await_thaws()
        wait_until(lambda: self.restart_workers() or not self.doomed, "the workers to leave")
        for worker in self.cluster.workers:
            worker.wait_for_output("is online")

    def processes(self):
        """All that descend from this lab's programs, orphans too: they inherit its TMPDIR."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self.temporary_dir):
                    found.append(process)
        return list(filter(is_alive, found))

    def _await_thaws(self):
        for timer in self._thaws:
            timer.join()

    def _read(self, job_id):
        events = self.streamed[job_id]
        # A stream also closes on a pause.
        while not any(event.type == "status" and event.data.status in ENDED for event in events):
            time.sleep(0.05)
            events.extend(self._reader.stream(job_id, after=events[-1].id if events else 0))


def thaw(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()
