"""Saying what is wrong with a request, and what was probably meant."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_CHOICES_SHOWN = 12


class Refusal(ValueError):
    """A field has a value that cannot work. The message names the fix."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field = field
        self.message = message


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    by_folded = {name.casefold(): name for name in known}
    if nearest := get_close_matches(given[:200].casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    names = list(by_folded.values())
    more = len(names) - MAX_CHOICES_SHOWN
    shown = ", ".join(names[:MAX_CHOICES_SHOWN])
    return f"Use one of: {shown}" + (f" and {more} more." if more > 0 else ".")
