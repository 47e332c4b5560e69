"""What the client raises."""

from collections.abc import Sequence

from trainport.resources import FieldError


class TrainportError(Exception):
    """A call did not succeed.

    `code` is a stable name for programs, `detail` says what to do, `errors` lists the fields at
    fault, and `status` is the HTTP status if there was a reply.
    """

    def __init__(
        self, code: str, detail: str, errors: Sequence[FieldError] = (), status: int | None = None
    ) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.errors = list(errors)
        self.status = status

    def __str__(self) -> str:
        unsaid = [error for error in self.errors if error.message not in self.detail]
        return "\n".join([self.detail, *(f"  {e.field}: {e.message}" for e in unsaid)])


class ServiceUnreachable(TrainportError):
    """The service does not answer, and the client has stopped trying."""
