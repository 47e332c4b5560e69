"""Numbers, times and categories as one vector for each row.

A row is stored with one value for each feature, and widened only when its micro-batch is taken.
So a category of a thousand values costs four bytes a row, not four thousand.
"""

import math
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from trainport.defaults.parts import some
from trainport.memo import once_for_each
from trainport.metadata import CategoryFeature, NumberFeature, TableInputs
from trainport_worker.data.dataset import Feed, Store
from trainport_worker.data.tables.unknown import unknown_share, warn_of_unknown
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware

MAX_CATEGORY_VALUES = 1000
_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)
# Bins let an MLP follow skewed columns and sharp bends, which trees otherwise do better.
_MAX_BINS = 32
_ROWS_PER_BIN = 1000
_MAX_BINS_IN_ALL = 1024
# Outliers or a long tail squeeze a column's middle half into a small part of its standard
# deviation. Such a column gets bins in a table of any size; others would only overfit with them.
_CRAMPED = 0.5
_CRUSHED = 0.01
_BINS_WHEN_CRAMPED = 8
_FAR_OUT = 3
# One wild cell among the validation rows would otherwise decide which epoch is kept.
_DEVIATIONS_BEYOND_TRAINING = 3


def fit(training_rows: pa.Table, context: Context) -> TableInputs:
    most_bins = min(_MAX_BINS, _MAX_BINS_IN_ALL // training_rows.num_columns)
    if context.spec.model.name == "linear":
        most_bins = 0
    features = [
        _fit_category(name, column, context)
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
        else _fit_number(name, column, most_bins, context)
        for name, column in zip(training_rows.column_names, training_rows.columns, strict=True)
    ]
    if constant := [feature.name for feature in features if feature.constant]:
        context.warn(
            "constant_columns",
            f"The training rows have no two different values in {some(constant)}, so a value there "
            "has no effect on a prediction. Leave such columns out, or add rows that differ.",
        )
    return TableInputs(features=features)


def inherit(inputs: TableInputs, training_rows: pa.Table, context: Context) -> TableInputs:
    shares = {
        feature.name: unknown_share(training_rows[feature.name], feature.values)
        for feature in inputs.features
        if isinstance(feature, CategoryFeature)
    }
    warn_of_unknown(shares, context)
    inputs = inputs.model_copy(deep=True)
    for feature in inputs.features:
        if isinstance(feature, CategoryFeature):
            continue
        values = _numbers(training_rows[feature.name])
        known = values[~np.isnan(values)]
        if (known != feature.center).any():
            feature.constant = None
        if feature.bounds:
            scaled = (values - feature.center) / feature.scale
            scaled = np.append(scaled, feature.bounds)
            feature.bounds = float(np.nanmin(scaled)), float(np.nanmax(scaled))
    return inputs


def _fit_category(name: str, column: pa.ChunkedArray, context: Context) -> CategoryFeature:
    counts = sorted(
        (-pair["counts"], pair["values"] or "", pair["values"] is None)
        for pair in pc.value_counts(column).to_pylist()
    )
    if len(counts) > MAX_CATEGORY_VALUES:
        context.warn(
            "rare_categories",
            f"The column {name!r} has {len(counts):,} values. Only the {MAX_CATEGORY_VALUES:,} "
            "most frequent are told apart.",
        )
    values = [None if is_null else value for _, value, is_null in counts[:MAX_CATEGORY_VALUES]]
    return CategoryFeature(name=name, values=values, constant=len(values) == 1)


def _fit_number(
    name: str, column: pa.ChunkedArray, most_bins: int, context: Context
) -> NumberFeature:
    values = _numbers(column)
    known = values[~np.isnan(values)] if column.null_count < len(column) else np.zeros(1)
    center, scale = known.mean(), known.std()
    constant: Literal["value", "missing"] | None = None
    if not np.ptp(known):
        center, scale = known[0], 1.0
        constant = "value" if column.null_count < len(column) else "missing"
    bins = min(most_bins, len(column) // _ROWS_PER_BIN)
    edges = _quantiles(known, bins)
    # Each value counts once, so that a code such as -999 stands out however often it occurs.
    distinct = np.unique(known)
    low, middle, high = np.quantile(distinct, [0.25, 0.5, 0.75])
    if 0 < high - low < _CRAMPED * scale and most_bins > 1:
        reach = _FAR_OUT * (high - low)
        fences = np.clip([low - reach, high + reach], distinct[0], distinct[-1])
        if len(np.unique(edges)) <= _BINS_WHEN_CRAMPED:
            edges = _quantiles(distinct, min(most_bins, _BINS_WHEN_CRAMPED))
        center, edges = middle, np.concatenate([edges, fences])
    elif 0 < high - low < _CRUSHED * scale:
        context.warn(
            "outliers",
            f"The column {name!r} runs from {distinct[0]:g} to {distinct[-1]:g}, but mostly lies "
            f"near {middle:g}, where this model can hardly tell values apart. If the far ones "
            "stand for missing values, upload it with those as `missing`.",
        )
    edges = np.unique(((edges - center) / scale).round(20).astype(np.float32))
    least, most = (distinct[[0, -1]] - center) / scale
    bounds = least - _DEVIATIONS_BEYOND_TRAINING, most + _DEVIATIONS_BEYOND_TRAINING
    is_time = pa.types.is_timestamp(column.type)
    return NumberFeature(
        name=name,
        type="datetime" if is_time else "number",
        center=center,
        scale=scale,
        bounds=None if context.spec.model.name == "linear" else bounds,
        edges=edges.tolist() if len(edges) > 2 else [],
        flags_gaps=column.null_count > 0,
        cycles=_cycles(name, context) if is_time else [],
        constant=constant,
    )


def _cycles(name: str, context: Context) -> list[float]:
    upload = context.request.files.dataset
    column = upload.manifest.column(name) if upload else None
    return [_DAY] if column and column.spelling and column.spelling.time_of_day else list(_CYCLES)


def _quantiles(values: np.ndarray, bins: int) -> np.ndarray:
    return np.asarray(np.quantile(values, np.linspace(0, 1, bins + 1)))


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """With NaN for missing values, and times in seconds."""
    if pa.types.is_timestamp(column.type):
        return np.asarray(_numbers(column.cast(pa.int64())) / 1e6)
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


def encode(table: pa.Table, inputs: TableInputs) -> list[np.ndarray]:
    stored: list[np.ndarray] = []
    for feature in inputs.features:
        column = table[feature.name]
        if isinstance(feature, CategoryFeature):
            codes = pc.index_in(column.cast(pa.string()), pa.array(feature.values, pa.string()))
            parts = [np.zeros(len(codes)) if feature.constant else codes.fill_null(-1).to_numpy()]
        else:
            values = _numbers(column)
            if feature.constant:  # The weights for any other value have never been trained.
                missing = (np.isnan(values) & feature.flags_gaps) | (feature.constant == "missing")
                values = np.where(missing, np.nan, feature.center)
            scaled = (values - feature.center) / feature.scale
            parts = [scaled.clip(*feature.bounds) if feature.bounds else scaled]
            parts += [np.isnan(values)] * feature.flags_gaps
            for period in feature.cycles:
                angles = 2 * math.pi * values / period
                parts += [np.sin(angles), np.cos(angles)]
        stored += [np.nan_to_num(part.astype(np.float32)) for part in parts]
    return [np.stack(stored, axis=1)]


class FeatureFeed(Feed):
    def __init__(self, arrays: list[Tensor], inputs: TableInputs, hardware: Hardware) -> None:
        self._stored = Store(arrays[0], hardware)
        columns = (column.to(hardware.device) for column in _recipe(inputs))
        self._source, self._start, self._slope, self._low, self._high, self._is_match = columns

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        values = self._stored.take(indices).index_select(1, self._source)
        values = values.sub_(self._start).mul_(self._slope).clamp(self._low, self._high)
        return (torch.where(self._is_match, values == 0, values),)


@once_for_each
def _recipe(inputs: TableInputs) -> list[Tensor]:
    """For each input: its stored column, where it starts, its slope, its bounds, and its kind."""
    rows: list[tuple[int, float, float, float, float, bool]] = []
    unbounded = (-math.inf, math.inf)
    source = 0
    for feature in inputs.features:
        if isinstance(feature, CategoryFeature):
            rows += [(source, float(code), 1.0, *unbounded, True) for code in range(feature.width)]
            source += 1
            continue
        rows.append((source, 0.0, 1.0, *unbounded, False))
        rows += [
            (source, low, 1 / (high - low), 0.0, 1.0, False)
            for low, high in pairwise(feature.edges)
        ]
        extras = range(source + 1, source + 1 + feature.flags_gaps + 2 * len(feature.cycles))
        rows += [(extra, 0.0, 1.0, *unbounded, False) for extra in extras]
        source = extras.stop
    return [torch.tensor(column) for column in zip(*rows, strict=True)]


feed = FeatureFeed
