"""Takes a worker's writes, each once, and only while its assignment stands."""

from collections.abc import Mapping

from sqlmodel import Session, col, select

from trainport.protocol import (
    CheckpointPart,
    EpochEnded,
    Exited,
    Logged,
    Progressed,
    Released,
    ReportBatch,
    Started,
    Stepped,
    Warned,
)
from trainport.refusal import Refusal
from trainport.resources import Epoch, StepPoint
from trainport_service import events, queue
from trainport_service.database.change import Change
from trainport_service.errors import Rejection, quoted
from trainport_service.jobs import attempts, checkpoints, logs, results, steps
from trainport_service.storage import Upload
from trainport_service.tables import ArtifactRow, AssignmentRow


def standing(session: Session, assignment_id: str) -> AssignmentRow:
    """The assignment, unless it has ended."""
    assignment = session.get(AssignmentRow, assignment_id)
    if assignment is None or assignment.finished_at:
        detail = f"The assignment {quoted(assignment_id)} has ended. Stop its processes."
        raise Rejection(409, "assignment_ended", detail)
    return assignment


def stands(session: Session, assignment_id: str) -> bool:
    assignment = session.get(AssignmentRow, assignment_id)
    return assignment is not None and not assignment.finished_at


def take(change: Change, assignment_id: str, batch: ReportBatch) -> None:
    end = batch.first + len(batch.reports)
    known = change.session.get(AssignmentRow, assignment_id)
    if known and end <= known.reports_taken:
        return
    assignment = standing(change.session, assignment_id)
    if batch.first > assignment.reports_taken:
        raise Refusal("first", f"Reports are missing. Send from {assignment.reports_taken} on.")
    if any(isinstance(report, Exited) for report in batch.reports[:-1]):
        raise Refusal("reports", "Nothing may follow an `exit`. Send it last.")
    fresh = batch.reports[assignment.reports_taken - batch.first :]
    job = queue.find(change, assignment.job_id)
    assignment.reports_taken = end

    epochs: list[Epoch] = []
    points: list[StepPoint] = []
    for report in fresh:
        match report:
            case Started():
                if report.voids:
                    epochs = [epoch for epoch in epochs if epoch.epoch <= report.epochs_done]
                    kept = report.progress.step or steps.BEFORE_ALL
                    points = [point for point in points if point.step <= kept]
                    results.rewind(change, job, report.epochs_done, report.progress.step)
                    steps.rewind(change, job, kept)
                if report.hub_commit:  # For every later attempt, and for whoever posts it again.
                    job.spec = job.spec | {
                        "model": job.spec["model"] | {"revision": report.hub_commit}
                    }
                job.check = report.check or job.check
                job.progress = report.progress
            case EpochEnded():
                epochs.append(report.epoch)
                events.emit(change, job, "epoch", report.epoch)
                job.progress = report.progress
            case Stepped():
                if (last_kept := report.voids_after) is not None:
                    points = [point for point in points if point.step <= last_kept]
                    steps.rewind(change, job, last_kept)
                points.append(report.point)
            case Progressed():
                events.emit(change, job, "progress", report.progress)
                job.progress = report.progress
            case Warned():
                events.warn(change, job, report.warning)
            case Released():
                attempts.release_devices(change, job, assignment)
    if epochs:
        results.add_epochs(change, job, epochs)
    if points:
        steps.add(change, job, points)
    logs.append(change, job, assignment, [report for report in fresh if isinstance(report, Logged)])
    if isinstance(last := fresh[-1], Exited):
        assignment.exited = True
        queue.finish(change, assignment, last)


def take_checkpoint(
    change: Change, assignment_id: str, upload: Upload, part: CheckpointPart
) -> None:
    job = queue.find(change, standing(change.session, assignment_id).job_id)
    checkpoints.add_part(change, job, upload, part)


def take_artifact(change: Change, assignment_id: str, upload: Upload, name: str) -> None:
    take_artifacts(change, assignment_id, {name: upload})


def take_artifacts(change: Change, assignment_id: str, uploads: Mapping[str, Upload]) -> None:
    job = queue.find(change, standing(change.session, assignment_id).job_id)
    for name, upload in uploads.items():
        results.add_artifact(change, job, upload, name)


def link_artifact(change: Change, assignment_id: str, sha256: str, name: str) -> None:
    job_id = standing(change.session, assignment_id).job_id
    query = select(ArtifactRow).filter_by(job_id=job_id, sha256=sha256)
    # The newest, since an earlier attempt's copy may be about to be replaced for its damage.
    row = change.session.exec(query.order_by(col(ArtifactRow.created_at).desc())).first()
    if row is None:
        raise Refusal("sha256", "The job has no such file. Send the file itself.")
    take_artifact(change, assignment_id, Upload(row.file_id, sha256, row.size_bytes), name)
