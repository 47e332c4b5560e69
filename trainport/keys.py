"""What an API key looks like, and what is kept of it."""

import hashlib
import re
import secrets
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

PREFIX = "tpk_"
KEY_CHARACTERS = re.compile("[!-~]{1,200}")
"""An HTTP library would refuse anything else as a header, and quote it."""
OWN_WORKER_VARIABLE = "TRAINPORT_OWN_WORKER_SHA256"
"""Through this, `trainport up` tells its service the hash of its worker's credential."""

Role = Literal["user", "admin", "worker"]


def new_secret() -> str:
    return PREFIX + secrets.token_hex(32)


def digest(secret: str) -> str:
    """A fast hash will do, since 256 random bits cannot be guessed."""
    return hashlib.sha256(secret.encode()).hexdigest()


class Grant(BaseModel):
    """What a key allows."""

    owner: Annotated[str, Field(pattern=r"^\w[\w.@+-]{0,63}$")]
    role: Role
    allow_code: bool = False
    max_devices: Annotated[int, Field(ge=1, le=1_000_000)] | None = None


class Key(Grant):
    id: str
    created_at: datetime
    revoked_at: datetime | None


class KeyRequest(BaseModel):
    """What `trainport keys` asks of `trainport_service.keys`."""

    action: Literal["create", "list", "revoke"]
    grant: Grant | None = None
    lifts_quota: bool = False
    """Else a new key without a limit takes over its owner's."""
    sha256: str | None = None
    key_id: str | None = None
    owner: str | None = None


class KeyReport(BaseModel):
    keys: list[Key]
    """Those that were created, listed or revoked."""
    quotas: dict[str, int]
