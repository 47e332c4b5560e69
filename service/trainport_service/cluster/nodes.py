"""Passes on what the workers of one attempt tell each other through `sync`."""

from collections.abc import Iterator

from sqlmodel import Session, col, select

from trainport.protocol import NodeState, SyncRequest
from trainport_service.database.change import Change
from trainport_service.jobs import attempts
from trainport_service.tables import AssignmentRow


def has_news(session: Session, worker_id: str, request: SyncRequest) -> bool:
    return any(
        view[part.node].serial > part.state.serial
        for part, view in _views(session, worker_id, request)
    )


def record(change: Change, worker_id: str, request: SyncRequest) -> None:
    for part, view in _views(change.session, worker_id, request):
        if view[part.node].serial > part.state.serial:
            part.state = view[part.node]
            attempts.wake_workers(change, attempts.parts(change.session, part.job_id, part.attempt))


def changed(session: Session, worker_id: str, request: SyncRequest) -> dict[str, list[NodeState]]:
    """The true state of each attempt of which the caller's view is out of date."""
    news = {}
    for part, view in _views(session, worker_id, request):
        states = [
            view[part.node] if other is part else _state(other)
            for other in attempts.parts(session, part.job_id, part.attempt)
        ]
        if states != view:
            news[part.id] = states
    return news


def _state(part: AssignmentRow) -> NodeState:
    if part.ending is None:
        return part.state
    is_done = part.state.phase == "done" or part.ending.outcome == "succeeded"
    # A stall is kept, so that a node that hears late still dumps its stacks.
    phase = "done" if is_done else "stalled" if part.state.phase == "stalled" else "gone"
    return part.state.model_copy(update={"phase": phase, "busy": False})


def _views(
    session: Session, worker_id: str, request: SyncRequest
) -> Iterator[tuple[AssignmentRow, list[NodeState]]]:
    if request.nodes:
        own = select(AssignmentRow).where(
            AssignmentRow.worker_id == worker_id, col(AssignmentRow.finished_at).is_(None)
        )
        for part in session.exec(own).all():
            if part.node < len(view := request.nodes.get(part.id, [])):
                yield part, view
