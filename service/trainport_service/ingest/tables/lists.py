"""Lists of words or whole numbers, which are kept as JSON since they may be a row's labels."""

import json
import unicodedata

MAX_ITEMS = 200
_MAX_CHARACTERS = 10_000


def as_cell(items: list[str]) -> str | None:
    """None for what is too long to be labels, such as a text's token ids."""
    if len(items) > MAX_ITEMS or sum(map(len, items)) > _MAX_CHARACTERS:
        return None
    return unicodedata.normalize("NFC", json.dumps(items, ensure_ascii=False))
