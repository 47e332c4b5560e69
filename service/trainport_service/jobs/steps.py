"""A job's curve by step: keeping its points, and reading them whole or thinned."""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, cast, delete, insert, select
from sqlmodel import Session, col

from trainport.resources import Page, StepPoint
from trainport_service.database.change import Change
from trainport_service.database.pages import page
from trainport_service.jobs import best
from trainport_service.jobs.views import require_job
from trainport_service.tables import JobRow, StepRow

MAX_THINNED_POINTS = 10_000
BEFORE_ALL = -1
"""A script's curve may begin at step 0."""
_VALIDATIONS_SAMPLED = 100

_POINTS = TypeAdapter(list[StepPoint])
_step, _loss, _val_loss = col(StepRow.step), col(StepRow.loss), col(StepRow.val_loss)
_OF_JOB = col(StepRow.job_id) == bindparam("job")
_VALIDATED = _val_loss.is_not(None)
_HAS_METRICS = col(StepRow.metrics) != {}
_INSERT = insert(StepRow)
_FORGET = delete(StepRow).where(_OF_JOB, _step == bindparam("number"))
_FORGET_AFTER = delete(StepRow).where(_OF_JOB, _step > bindparam("number"))
_ALL = select(StepRow).where(_OF_JOB)
_BY_VAL_LOSS = _ALL.where(_VALIDATED).order_by(_val_loss, _step)
_BEST = _BY_VAL_LOSS.limit(1)
# What thinning keeps of each stretch, the most telling first. A null loss was not finite.
_SPIKES = (
    _loss.desc().nulls_first(),
    _loss.nulls_last(),
    col(StepRow.grad_norm).desc().nulls_last(),
)


def add(change: Change, job: JobRow, points: Collection[StepPoint]) -> None:
    """Store points, each in place of an earlier one of its step. A script's add to that."""
    if "script" in job.spec:
        points = _merged(change.session, job.id, points)
    rows = {point.step: {"job_id": job.id, **vars(point)} for point in points}
    connection = change.session.connection()
    connection.execute(_FORGET, [{"job": job.id, "number": step} for step in rows])
    connection.execute(_INSERT, list(rows.values()))
    replaces_best = job.best_point is not None and job.best_point.step in rows
    if replaces_best or any(point.val_loss is not None for point in points):
        _find_best(change, job, () if replaces_best else points)


def rewind(change: Change, job: JobRow, step: int) -> None:
    """Void the points beyond the step that an attempt starts from."""
    change.session.connection().execute(_FORGET_AFTER, {"job": job.id, "number": step})
    if job.best_point and job.best_point.step > step:
        _find_best(change, job)


def read(session: Session, job_id: str, after: int, limit: int) -> Page[StepPoint]:
    require_job(session, job_id)
    query = _ALL.where(_step > after).order_by(_step).limit(limit + 1)
    return page(_fetch(session, job_id, query), limit)


def thinned(session: Session, job_id: str, after: int, most: int) -> Page[StepPoint]:
    """The ends, the validations in up to half of the room, and the spikes in the rest.

    The database does the search, so that no more than `most` points are ever in memory.
    """
    require_job(session, job_id)
    later = select(_step).where(_OF_JOB, _step > after)
    leading = _steps(session, job_id, later.order_by(_step).limit(most + 1))
    if len(leading) <= most:
        return read(session, job_id, after, most)
    first, (last,) = leading[0], _steps(session, job_id, later.order_by(_step.desc()).limit(1))
    kept = {first, last}

    room = (most - len(kept)) // 2
    validated = _steps(session, job_id, later.where(_VALIDATED).limit(room + 1))
    if len(validated) > room:
        validated = _extremes(session, job_id, first, last, room, [_val_loss.nulls_last()])
    if not validated:  # A script may measure only other things, such as a test loss.
        measured = _steps(session, job_id, later.where(_HAS_METRICS).limit(room + 1))
        validated = measured if len(measured) <= room else []
    kept.update(validated)
    kept.update(_extremes(session, job_id, first, last, most - len(kept), _SPIKES))
    return Page(data=_fetch(session, job_id, _ALL.where(_step.in_(kept)).order_by(_step)))


def validations(session: Session, job_id: str) -> list[StepPoint]:
    """The points with a `val_loss`, the best first."""
    return _fetch(session, job_id, _BY_VAL_LOSS)


def metric_names(session: Session, job_id: str) -> list[str]:
    """What the job's validations measure. The first may lie far into the curve."""
    job = session.get(JobRow, job_id)
    if job and "script" in job.spec:  # Any of its points may have a new one.
        query = select(col(StepRow.metrics)).where(_OF_JOB, _HAS_METRICS).order_by(_step)
        found = session.connection().scalars(
            query.execution_options(yield_per=1000), {"job": job_id}
        )
        return list(dict.fromkeys(name for metrics in found for name in metrics))
    points = _fetch(session, job_id, _BY_VAL_LOSS.limit(_VALIDATIONS_SAMPLED))
    return list(dict.fromkeys(name for point in points for name in point.metrics))


def _merged(session: Session, job_id: str, points: Collection[StepPoint]) -> list[StepPoint]:
    stored = _fetch(session, job_id, _ALL.where(_step.in_({point.step for point in points})))
    merged = {point.step: point for point in stored}
    for point in points:
        earlier = merged.get(point.step, point)
        told = {name: value for name, value in vars(point).items() if value is not None}
        both = {"epoch": point.epoch or earlier.epoch, "metrics": earlier.metrics | point.metrics}
        merged[point.step] = earlier.model_copy(update=told | both)
    return list(merged.values())


def _extremes(
    session: Session,
    job_id: str,
    first: int,
    last: int,
    most: int,
    orders: Sequence[ColumnElement[Any]],
) -> list[int]:
    """Cut the steps into equal stretches, and take from each the first step in each order."""
    orders = orders[:most]
    if not orders:
        return []
    count, span = most // len(orders), last - first + 1
    stretches = select(cast(0, BigInteger).label("number")).cte(recursive=True)
    stretches = stretches.union_all(
        select(stretches.c.number + 1).where(stretches.c.number + 1 < count)
    )
    start, end = (first + (stretches.c.number + edge) * span // count for edge in (0, 1))
    within = select(_step).where(_OF_JOB, _step >= start, _step < end).correlate(stretches)
    picks = (within.order_by(order, _step).limit(1).scalar_subquery() for order in orders)
    rows = session.connection().execute(select(*picks).select_from(stretches), {"job": job_id})
    return [step for row in rows for step in row if step is not None]


def _steps(session: Session, job_id: str, query: Select[Any]) -> list[int]:
    return list(session.connection().scalars(query, {"job": job_id}))


def _fetch(session: Session, job_id: str, query: Select[Any]) -> list[StepPoint]:
    rows = session.connection().execute(query, {"job": job_id})
    return _POINTS.validate_python([row._asdict() for row in rows])


def _find_best(change: Change, job: JobRow, added: Collection[StepPoint] = ()) -> None:
    """`added` are all that has changed, if any are given."""
    if (metric := best.metric_of(job)) == "val_loss":
        job.best_point = next(iter(_fetch(change.session, job.id, _BEST)), None)
        return
    points = [job.best_point, *added] if added else validations(change.session, job.id)
    in_order = sorted(filter(None, points), key=lambda point: point.step)
    job.best_point = best.best_of(in_order, metric)
