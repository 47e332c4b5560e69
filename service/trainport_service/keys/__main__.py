"""`python -m trainport_service.keys`, the database's end of `trainport keys`.

It reads a `KeyRequest` on standard input and prints a `KeyReport`.
"""

import sys

from sqlmodel import Session

from trainport.keys import KeyReport, KeyRequest
from trainport.settings import ServiceSettings
from trainport_service import keys
from trainport_service.database.backends.sqlite import Sqlite
from trainport_service.database.opening import backend_of, refuse_files_of_another, visit_database
from trainport_service.errors import CannotStart
from trainport_service.scheduling.quotas import quotas


def main() -> int:
    request = KeyRequest.model_validate_json(sys.stdin.buffer.read())
    try:
        print(_report(ServiceSettings(), request).model_dump_json())
    except CannotStart as refusal:
        print(refusal, file=sys.stderr)
        return 2
    return 0


def _report(settings: ServiceSettings, request: KeyRequest) -> KeyReport:
    backend = backend_of(settings)
    if request.action != "create" and isinstance(backend, Sqlite) and _is_absent(backend):
        refuse_files_of_another(settings, None)
        # An empty database in a mistyped folder would pass for the service's, with `backup` too.
        return KeyReport(keys=[], quotas={})
    with (
        visit_database(settings) as database,
        Session(database.writer) as session,
        session.begin(),
    ):
        return _carry_out(session, request)


def _is_absent(backend: Sqlite) -> bool:
    try:
        backend.path.stat()
    except OSError as error:  # Opening it explains any other cause.
        return isinstance(error, FileNotFoundError)
    return False


def _carry_out(session: Session, request: KeyRequest) -> KeyReport:
    if request.action == "create":
        assert request.grant
        assert request.sha256
        grant = request.grant
        if not (grant.max_devices or request.lifts_quota or grant.role == "worker"):
            # Or replacing a key would set its owner free.
            grant.max_devices = quotas(session.connection()).get(grant.owner)
        found = [keys.create(session, grant, request.sha256)]
    elif request.action == "revoke":
        found = keys.revoke(
            session, key_id=request.key_id, sha256=request.sha256, owner=request.owner
        )
    else:
        found = keys.every(session)
    session.flush()
    return KeyReport(keys=found, quotas=quotas(session.connection()))


if __name__ == "__main__":
    sys.exit(main())
