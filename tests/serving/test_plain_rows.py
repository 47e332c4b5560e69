"""Rows that need no reading skip it, and are stored as the reader would store them."""

import io

import pyarrow.parquet as pq
import pytest

from trainport.manifest import TABLE_FILE
from trainport.metadata import ModelMetadata
from trainport.refusal import Refusal
from trainport_service.predictions import few_rows

NUMBER = {"type": "number", "center": 0, "scale": 1, "edges": [], "flags_gaps": False}
TOWNS = ["Bonn", "NA", "007", "True", None]


def model(**spelling):
    features = [NUMBER | {"name": "area"}, {"name": "town", "type": "category", "values": TOWNS}]
    return ModelMetadata(
        model={"name": "mlp"},
        task="regression",
        outputs=1,
        classes=None,
        columns={"area": "number", "town": "category"},
        spellings={"area": spelling},
        inputs={"kind": "table", "features": features},
    )


def stored(rows, metadata):
    try:
        manifest, files = few_rows.convert(rows, metadata, ["town"])
    except Refusal as refusal:
        return refusal.message
    return manifest.rows, pq.read_table(io.BytesIO(files[TABLE_FILE])).to_pylist()


@pytest.mark.parametrize("spelling", [{}, {"decimal": ","}, {"unit": "%", "fractions": True}])
def test_the_short_way_gives_what_the_long_way_gives(spelling, monkeypatch):
    metadata = model(**spelling)
    areas = [80, 1.234, -1e-9, None, 2**53 + 1, 10**400, True, "1,5", [1]]
    towns = [*TOWNS, " Bonn", "null", 7, ["Bonn"]]
    batches = [[{"area": area, "town": "Bonn"}] for area in areas]
    batches += [[{"town": town, "area": 1}, {"area": 0.5, "town": "Bonn"}] for town in towns]
    batches += [[{"area": None, "town": None}], [{"area": 1}], [{}], [3]]
    plain = [few_rows._are_plain(rows, metadata) for rows in batches]
    assert sum(plain) == (0 if "fractions" in spelling else 10)
    found = [stored(rows, metadata) for rows in batches]
    monkeypatch.setattr(few_rows, "_are_plain", lambda *_: False)
    assert found == [stored(rows, metadata) for rows in batches]
