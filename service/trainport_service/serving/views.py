"""Turns endpoints' rows, and what is warm, into the resources that users see."""

from collections import defaultdict
from collections.abc import Sequence

from sqlmodel import Session, select

from trainport.endpoints import Endpoint, EndpointStatus, EndpointVersion
from trainport_service.runtime import Runtime
from trainport_service.serving import records
from trainport_service.tables import EndpointRow, VersionRow


async def endpoints(service: Runtime) -> list[Endpoint]:
    """By name."""

    def read(session: Session) -> tuple[Sequence[EndpointRow], Sequence[VersionRow]]:
        return session.exec(select(EndpointRow)).all(), records.versions(session)

    rows, every = await service.read(read)
    versions = defaultdict(list)
    for version in every:
        versions[version.endpoint].append(version)
    return [_shown(service, row, versions[row.name]) for row in sorted(rows, key=lambda r: r.name)]


async def endpoint(service: Runtime, name: str) -> Endpoint:
    found = await service.read(lambda s: (records.find(s, name), records.versions(s, name)))
    return _shown(service, *found)


def _shown(service: Runtime, row: EndpointRow, versions: Sequence[VersionRow]) -> Endpoint:
    present = next(each for each in versions if each.version == row.version)
    status, reason, worker = _standing(service, row.name)
    if present.runs_code and not service.settings.allow_code:
        status, reason = "failed", "It runs a user's own code. Start the service with --allow-code."
    return Endpoint(
        **row.model_dump(),
        status=status,
        status_reason=reason,
        job_id=present.job_id,
        kind=present.kind,
        worker=worker,
        versions=[EndpointVersion.model_validate(each, from_attributes=True) for each in versions],
    )


def _standing(service: Runtime, name: str) -> tuple[EndpointStatus, str | None, str | None]:
    if (awake := service.serving.awake.get(name)) is None:
        return "idle", None, None
    replica = service.serving.replicas.get(awake.target.key)
    if replica and replica.link:
        return "ready" if replica.load_id else "loading", None, replica.link.worker
    if replica and replica.waits_for:
        return "waiting", replica.waits_for, None
    if trouble := awake.trouble:
        return "waiting" if trouble.status in (429, 503) else "failed", trouble.detail, None
    return "loading", None, None
