"""The keys in memory, so that a request costs a hash and a look-up but no query."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from sqlmodel import Session, col, func, select

from trainport.keys import PREFIX, Grant, digest
from trainport_service.access.identity import LOCAL, Identity
from trainport_service.cluster import workers
from trainport_service.database.change import Change
from trainport_service.errors import Rejection
from trainport_service.runtime import Runtime
from trainport_service.tables import KeyRow

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 0.5
OWN_WORKER = Identity("local", "worker", "key_up")
"""The worker of `trainport up`. Its credential is in no database, so it closes no service."""

_HOW_TO_GET_ONE = "The service's operator makes one with `trainport keys create OWNER`."
_MISSING = (
    "This service needs an API key. Send `Authorization: Bearer KEY`; for `trainport` and its "
    "client, set TRAINPORT_API_KEY."
)


@dataclass(frozen=True)
class _Keys:
    counts: tuple[int, int]
    """Of all keys and of revoked ones. Both only grow, so they tell of every change."""
    in_force: dict[str, Identity]
    revoked: set[str]


class Keyring:
    """Used on the event loop only, once it is made."""

    def __init__(self, service: Runtime, own_worker_sha256: str | None) -> None:
        self._service = service
        self._own_worker_sha256 = own_worker_sha256
        self._keys = service.store.read(_load, None)
        self._applied: _Keys | None = None  # They may have changed while no service ran.
        self.is_open = not self._keys.counts[0]
        self._refreshing = asyncio.Lock()
        self._refreshes_begun = 0
        self._calls: dict[asyncio.Timeout, str | None] = {}

    async def identify(self, secret: str | None) -> Identity:
        sha256 = digest(secret) if secret else None
        if secret and secret.startswith(PREFIX) and not self._knows(sha256):
            await self._refresh()  # So that a key works from the moment that it is printed.
        return self._identity(sha256)

    @asynccontextmanager
    async def while_valid(self, secret: str | None) -> AsyncIterator[None]:
        """Cancel the block, and raise the 401, once `identify` would refuse this caller."""
        sha256 = digest(secret) if secret else None
        self._identity(sha256)
        try:
            async with asyncio.timeout(None) as call:
                self._calls[call] = sha256
                try:
                    yield
                finally:
                    self._calls.pop(call, None)
        except TimeoutError:
            if call.expired():
                self._identity(sha256)
            raise

    async def keep_fresh(self, service: Runtime) -> None:
        while True:
            with suppress(Rejection):  # While the database is away, the known keys stand.
                await self._refresh()
                if (keys := self._keys) is not self._applied and not self.is_open:
                    await service.write(_apply)
                    self._applied = keys
            await asyncio.sleep(REFRESH_SECONDS)

    def _knows(self, sha256: str | None) -> bool:
        keys = self._keys
        return (
            sha256 in keys.in_force or sha256 in keys.revoked or sha256 == self._own_worker_sha256
        )

    def _identity(self, sha256: str | None) -> Identity:
        if sha256 is not None and sha256 == self._own_worker_sha256:
            return OWN_WORKER
        if self.is_open:
            return LOCAL
        if sha256 is None:
            raise Rejection(401, "missing_key", f"{_MISSING} {_HOW_TO_GET_ONE}")
        if identity := self._keys.in_force.get(sha256):
            return identity
        if sha256 in self._keys.revoked:
            detail = "This API key has been revoked. Use another."
            raise Rejection(401, "revoked_key", f"{detail} {_HOW_TO_GET_ONE}")
        detail = f"This API key is not one of this service's. Copy it whole, from `{PREFIX}` on."
        raise Rejection(401, "invalid_key", f"{detail} {_HOW_TO_GET_ONE}")

    async def _refresh(self) -> None:
        """Callers who wait together share one query, so that bad keys cannot crowd out others."""
        begun_before = self._refreshes_begun
        async with self._refreshing:
            if self._refreshes_begun == begun_before:
                self._refreshes_begun += 1
                keys = await self._service.read(_load, self._keys)
                if keys is not self._keys:
                    self._adopt(keys)

    def _adopt(self, keys: _Keys) -> None:
        # Never open again, whatever becomes of the table: the socket may face the network.
        self._keys, self.is_open = keys, False
        logger.info("keys: %d in force, %d revoked", len(keys.in_force), len(keys.revoked))
        for call, sha256 in list(self._calls.items()):
            try:
                self._identity(sha256)
            except Rejection:
                call.reschedule(0)
                del self._calls[call]


def _load(session: Session, known: _Keys | None) -> _Keys:
    made, revoked = session.exec(select(func.count(), func.count(col(KeyRow.revoked_at)))).one()
    if known and known.counts == (made, revoked):
        return known
    keys = _Keys((made, revoked), {}, set())
    for row in session.exec(select(KeyRow)):
        if row.revoked_at:
            keys.revoked.add(row.sha256)
        else:
            grant = Grant.model_validate(row, from_attributes=True)
            keys.in_force[row.sha256] = Identity(grant.owner, grant.role, row.id, grant.allow_code)
    return keys


def _apply(change: Change) -> None:
    change.replan = True  # A quota may have changed.
    workers.shut_out_keyless(change)
