"""Groups whose jobs a scripted worker pretends to train."""

from tests.support.cluster import TINY_JOB
from tests.support.fake_worker import epoch, started

JOB = TINY_JOB | {"dataset": {"name": "synthetic", "validation": 0.2}, "epochs": 9}


def sweep_of(rates, **options):
    return {"job": JOB, "parameters": {"optimizer.lr": rates}} | options


def post(service, kind, body):
    """The new group's path."""
    return service.call("POST", f"/v1/{kind}s", json=body).headers["location"]


def statuses(group):
    return [member["status"] for member in group.get("trials") or group["results"]]


def train(worker, assignment):
    """Up to its rung or its end. The lower its learning rate, the lower its loss."""
    done = assignment.checkpoints[0].step if assignment.checkpoints else 0
    spec, stop = assignment.spec, assignment.stop_after_epoch
    last = stop or spec.epochs
    epochs = [epoch(n, val_loss=spec.optimizer.lr + 1 / n) for n in range(done + 1, last + 1)]
    worker.report(assignment, started(done), *epochs)
    worker.put_checkpoint(assignment, last, epoch=last)
    worker.exit(assignment, "stopped" if stop else "succeeded")


def train_all(worker, most=1000):
    """Whatever it is given, in order. Returns how many assignments that was."""
    given, count = [], 0
    while count < most and (given := given + worker.sync().run):
        train(worker, given.pop(0))
        count += 1
    return count
