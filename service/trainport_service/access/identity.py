"""Who a request comes from."""

from dataclasses import dataclass

from trainport.keys import Role
from trainport_service.errors import Rejection, quoted


@dataclass(frozen=True)
class Identity:
    owner: str
    role: Role
    key_id: str | None
    """None on an open service."""
    allow_code: bool = False

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    def require_admin(self) -> None:
        if not self.is_admin:
            detail = "Only an admin may do this. Ask one, or use a key made with --role admin."
            raise Rejection(403, "admin_only", detail)

    def require_owner(self, owner: str, what: str) -> None:
        if owner != self.owner and not self.is_admin:
            raise Rejection(
                403,
                "not_owner",
                f"{what} belongs to {quoted(owner)}, and your key to {quoted(self.owner)}. Ask "
                "its owner or an admin to do this.",
            )


LOCAL = Identity("local", "admin", None, allow_code=True)
"""Every caller of an open service."""
