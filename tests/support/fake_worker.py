"""A worker that trains nothing: a test says, call by call, what it tells the service."""

import hashlib
import time
from collections import Counter

import httpx

from tests.support.fake_link import FakeLink
from trainport.protocol import SyncReply


def offer(
    name="fake",
    devices=2,
    *,
    accelerator="cpu",
    instance=None,
    boot=None,
    has_bf16=False,
    extras=(),
    **fields,
):
    return {
        "name": name,
        "instance": instance or f"{name}-folder",
        "boot": boot or time.time_ns(),
        "accelerator": accelerator,
        "devices": [{"name": "imaginary"}] * devices,
        "has_bf16": has_bf16,
        "version": "0",
        "torch_version": "0",
        "extras": list(extras),
    } | fields


def progress(epoch, step=None, **fields):
    return {"epoch": epoch, "epochs": 3, "step": epoch if step is None else step} | fields


def progressed(epoch, step, **fields):
    return {"type": "progress", "progress": progress(epoch, step, **fields)}


def started(epochs_done=0, step=None):
    return {"type": "started", "epochs_done": epochs_done, "progress": progress(epochs_done, step)}


def epoch(number, loss=1.0, val_loss=None, **metrics):
    record = {"epoch": number, "loss": loss, "val_loss": val_loss, "metrics": metrics}
    record |= {"samples": 100, "val_samples": 0, "lr": 0.01, "seconds": 1, "samples_per_second": 1}
    return {"type": "epoch", "epoch": record, "progress": progress(number)}


def point(step, loss=1.0, val_loss=None, *, epoch=1, grad_norm=0.5, **metrics):
    record = {"step": step, "epoch": epoch, "loss": loss, "lr": 0.01, "grad_norm": grad_norm}
    return {"type": "step", "point": record | {"val_loss": val_loss, "metrics": metrics}}


def log(text, rank=0):
    return {"type": "log", "rank": rank, "text": text}


def exited(outcome, code=None, **fields):
    error = {"code": code or outcome, "message": "Scripted."}
    has_error = outcome not in ("succeeded", "stopped")
    return {"type": "exit", "outcome": outcome, "error": error if has_error else None, **fields}


class FakeWorker:
    def __init__(self, url, *args, **options):
        self.offer = offer(*args, **options)
        self.http = httpx.Client(base_url=url, timeout=90, trust_env=False, verify=False)
        self.running = []
        self.calls = []
        self.links = []
        self.reports_sent = Counter()

    def link(self, **options):
        self.links.append(FakeLink(self, **options))
        return self.links[-1]

    def close(self):
        for link in self.links:
            link.close()
        self.http.close()

    def call_sync(self, **fields):
        """The raw reply. The worker learns nothing from it, as if it were lost."""
        body = {"worker": self.offer, "running": self.running, "calls": self.calls} | fields
        return self.http.post("/v1/workers/sync", json=body)

    def sync(self, **fields):
        response = self.call_sync(**fields)
        assert response.status_code == 200, response.text
        reply = SyncReply.model_validate_json(response.content)
        self.running = [other for other in self.running if other not in reply.kill]
        self.running += [assignment.id for assignment in reply.run]
        self.calls = [other for other in self.calls if other not in reply.kill]
        self.calls += [call.id for call in reply.calls]
        return reply

    def take(self):
        """Wait for exactly one new assignment."""
        for _ in range(100):
            if run := self.sync(wait_seconds=5).run:
                (assignment,) = run
                return assignment
        raise TimeoutError("no assignment came")

    def take_call(self):
        """Wait for exactly one new worker call."""
        for _ in range(10):
            if calls := self.sync(wait_seconds=5).calls:
                (call,) = calls
                return call
        raise TimeoutError("no worker call came")

    def fetch(self, stored):
        content = self.http.get(stored.url).raise_for_status().content
        assert hashlib.sha256(content).hexdigest() == stored.sha256
        assert len(content) == stored.size_bytes
        return content

    def answer(self, call, result):
        self.calls.remove(call.id)
        params = {"sha256": hashlib.sha256(result).hexdigest()}
        path = f"/v1/workers/calls/{call.id}/result"
        return self.http.put(path, params=params, content=result)

    def fail(self, call, code, message="Scripted."):
        self.calls.remove(call.id)
        error = {"code": code, "message": message}
        return self.http.post(f"/v1/workers/calls/{call.id}/failure", json=error)

    def call_reports(self, assignment, reports, first=None):
        first = self.reports_sent[assignment.id] if first is None else first
        path = f"/v1/workers/assignments/{assignment.id}/reports"
        return self.http.post(path, json={"first": first, "reports": reports})

    def report(self, assignment, *reports):
        response = self.call_reports(assignment, reports)
        assert response.status_code == 204, response.text
        self.reports_sent[assignment.id] += len(reports)

    def exit(self, assignment, outcome="succeeded", code=None, **fields):
        self.report(assignment, exited(outcome, code, **fields))
        self.running.remove(assignment.id)

    def put_checkpoint(self, assignment, step, content=b"state", epoch=0, **params):
        return self._put(assignment, "checkpoint", content, {"epoch": epoch, "step": step} | params)

    def put_artifact(self, assignment, name, content=b"weights", **params):
        return self._put(assignment, f"artifacts/{name}", content, params)

    def _put(self, assignment, path, content, params):
        if "sha256" not in params:
            params["sha256"] = hashlib.sha256(content).hexdigest()
        path = f"/v1/workers/assignments/{assignment.id}/{path}"
        return self.http.put(path, params=params, content=content)
