"""Tells a request that was sent again from a new one.

OpenAI's clients send a POST again by themselves when its reply is lost. They give it no idempotency
key, but they count their tries in a header.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

# A try lasts ten minutes at most, unless its program has set another timeout.
_LONGEST_TRY = timedelta(minutes=11)
_MOST_TRIES = 100


@dataclass(frozen=True)
class Repeat:
    key: str | None
    earlier_tries: int

    def since(self) -> datetime | None:
        """From when on the same body is this request's own earlier try. None if it has none."""
        if self.key or not self.earlier_tries:
            return None
        return datetime.now(UTC) - min(self.earlier_tries, _MOST_TRIES) * _LONGEST_TRY
