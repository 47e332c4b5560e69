"""Rows with several labels each."""

import json
from random import Random

LABELS = ["big", "red", "round"]


def tagged(count, seed=0):
    """Each label is there if its column is above 0.3, so some rows have none."""
    random, rows = Random(seed), []
    for _ in range(count):
        row = {f"x_{label}": round(random.gauss(0, 1), 4) for label in LABELS}
        rows.append(row | {"tags": [label for label in LABELS if row[f"x_{label}"] > 0.3]})
    return rows


def joined(rows, separator="|"):
    return [row | {"tags": separator.join(row["tags"])} for row in rows]


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
