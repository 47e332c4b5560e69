"""Reads the labels in a cell of a multilabel target, for the service and the worker alike."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

SEPARATORS = ("|", ";", ",")
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")
# As NumPy prints an array of strings, which is how pandas writes a list that came from Parquet.
_QUOTED_ITEMS = re.compile(r"\[(?>\s*+(?:'[^']*+'|\"[^\"]*+\"))*+\s*+\]")
_QUOTED_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_MAX_LITERAL_CHARACTERS = 20_000


def labels_in(cell: str | None, separator: str | None) -> list[str]:
    """Each of them once. A cell in brackets is a list, as JSON or Python writes one."""
    if cell is None:
        return []
    items = as_list(cell)
    if items is None:
        items = cell.split(separator) if separator else [cell]
    return list(dict.fromkeys(filter(None, map(str.strip, items))))


def as_list(cell: str) -> list[str] | None:
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    if "\\" not in cell and _QUOTED_ITEMS.fullmatch(cell):
        return [single or double for single, double in _QUOTED_ITEM.findall(cell)]
    for parse in (json.loads, ast.literal_eval)[: 1 + (len(cell) <= _MAX_LITERAL_CHARACTERS)]:
        try:
            items = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list):
            return [str(item) for item in items if item is not None]
    return re.split(r"," if "," in cell or not _is_spaced_numbers(cell) else r"\s+", cell[1:-1])


def _is_spaced_numbers(cell: str) -> bool:
    return all(map(_WHOLE.fullmatch, cell[1:-1].split()))


def all_labels(cells: Iterable[object], separator: str | None) -> list[int] | list[str]:
    """Sorted, and as numbers if all of them are whole numbers."""
    labels = {label for cell in cells for label in labels_in(str(cell), separator)}
    return sorted(map(int, labels)) if all(map(_WHOLE.fullmatch, labels)) else sorted(labels)


def near_twins(labels: Iterable[object]) -> Iterator[tuple[str, str]]:
    """Pairs that differ only in case, width or a full stop."""
    seen: dict[str, str] = {}
    for label in map(str, labels):
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if len(key) > 1 and seen.setdefault(key, label) != label:
            yield seen[key], label


def separators_in(cells: Sequence[str]) -> list[str]:
    plain = [cell for cell in cells if as_list(cell) is None]
    return [each for each in SEPARATORS if any(each in cell for cell in plain)]


def example_of_several(cells: Sequence[str]) -> str | None:
    """One of these different cells, if they look like sets of labels and not like names.

    Labels recur in other company. So do the states in `Salem, OR`, but such cells all have the same
    number of parts, and most parts are in one cell only.
    """
    for separator in (None, *SEPARATORS):
        parts = [labels_in(cell, separator) for cell in cells]
        counts = Counter(label for labels in parts for label in labels)
        recurring = sum(count > 1 for count in counts.values())
        is_varied = len(set(map(len, parts))) > 1 and 2 * recurring > len(counts)
        if is_varied if separator in (";", ",") else recurring:
            pairs = zip(cells, parts, strict=True)
            if example := next((cell for cell, labels in pairs if len(labels) > 1), None):
                return example
    return None
