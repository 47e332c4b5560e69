"""Splits by time and by group, and the warnings that ask for them."""

from datetime import date, timedelta
from random import Random

import pytest
import torch

from tests.support.in_process import ingest, request_for
from tests.support.uploads import to_csv
from trainport.defaults import resolve
from trainport.refusal import Refusal
from trainport.spec import JobSpec
from trainport_worker.data import load_data
from trainport_worker.data.split import split_rows
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware

ID = "ds_" + "0" * 20


def visits():
    """In no order of time, with the day first in each date, and 7 rows for each day."""
    random, rows = Random(0), []
    for number in range(350):
        day = date(2023, 12, 1) + timedelta(number // 7)
        rows.append(
            {
                "day": None if number % 50 == 3 else f"{day:%d/%m/%Y}",
                "month": f"{day:%Y-%m}",
                "patient_id": f"p{random.randrange(40)}",
                "ward": random.choice("ab"),
                "trend": number // 7,
                "cost": random.random(),
            }
        )
    random.shuffle(rows)
    return rows


ROWS = visits()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return ingest(to_csv(ROWS), tmp_path_factory.mktemp("visits"))


def resolved(manifest, parent=None, seed=1, **dataset):
    warnings = []
    spec = JobSpec(dataset={"id": ID, "target": "cost"} | dataset)
    options = {"manifests": {ID: manifest}, "parent": parent, "warn": warnings.append}
    return resolve(spec, drawn_seed=seed, **options), {w.code: w.message for w in warnings}


def sides(spec, stored, folder):
    data = load_data(Context(request_for(spec, folder, stored), Hardware(), print))
    return data, *([ROWS[row] for row in side.indices] for side in (data.train, data.validation))


def test_the_latest_days_validate_whole_and_nothing_is_fitted_on_them(stored, tmp_path):
    spec, warnings = resolved(stored.manifest, split_by={"time": "day"}, validation=0.21)
    data, train, validation = sides(spec, stored, tmp_path)
    assert {row["trend"] for row in train} == set(range(40))
    assert {row["trend"] for row in validation} == set(range(40, 50))
    assert len(train) + len(validation) == 343
    assert list(warnings) == ["rows_without_split_key"]
    assert warnings["rows_without_split_key"].startswith("7 rows have no 'day'")
    features = {feature.name: feature for feature in data.inputs.features}
    assert features["trend"].center == pytest.approx(19.5, abs=1)


def test_months_are_times(stored, tmp_path):
    spec, _ = resolved(stored.manifest, split_by={"time": "month"})
    _, train, validation = sides(spec, stored, tmp_path)
    assert [{row["month"] for row in side} for side in (train, validation)] == [
        {"2023-12"},
        {"2024-01"},
    ]


def test_no_group_is_on_both_sides_and_the_seed_chooses_them(stored, tmp_path):
    chosen = []
    for seed in (1, 2):
        options = {"split_by": {"group": "patient_id"}, "validation": 0.2}
        spec, _ = resolved(stored.manifest, seed=seed, **options)
        _, *found = sides(spec, stored, tmp_path / str(seed))
        train, validation = ({row["patient_id"] for row in side} for side in found)
        assert train.isdisjoint(validation)
        assert sum(map(len, found)) == 350
        assert 60 <= len(found[1]) <= 80
        assert "patient_id" not in spec.dataset.features
        chosen.append(validation)
    assert chosen[0] != chosen[1]
    assert resolved(stored.manifest, parent=spec)[0].dataset == spec.dataset


def test_a_huge_group_stays_in_training(stored):
    keys = torch.cat([torch.zeros(900), torch.arange(100) // 10 + 1])
    for seed in range(10):
        options = {"split_by": {"group": "ward"}, "validation": 0.05}
        _, validation = split_rows(keys, resolved(stored.manifest, seed=seed, **options)[0], keys)
        assert len(validation) == 50


def test_a_random_split_is_doubted_only_where_rows_are_dated_or_grouped(stored):
    manifest = stored.manifest
    warnings = resolved(manifest)[1]
    assert '{"time": "day"}' in warnings["may_need_time_split"]
    assert '{"group": "patient_id"}' in warnings["may_need_group_split"]
    assert resolved(manifest, validation=0)[1] == {}
    names = {"day": "birth_date", "patient_id": "product_id"}
    columns = [c.model_copy(update={"name": names.get(c.name, c.name)}) for c in manifest.columns]
    assert resolved(manifest.model_copy(update={"columns": columns}))[1] == {}


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ({"split_by": {"time": "ward"}}, "Name a column of dates"),
        ({"split_by": {"group": "patient"}}, "Did you mean"),
        ({"split_by": {"time": "day"}, "validation": 0}, "such as 0.1"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(stored, dataset, words):
    with pytest.raises(Refusal, match=words):
        resolved(stored.manifest, **dataset)
