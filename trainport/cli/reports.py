"""The commands that say how good a job's model is."""

import json
from typing import Annotated

import typer
from pydantic import JsonValue

from trainport.cli.connected import connected
from trainport.cli.options import JobId, Json
from trainport.cli.output import err, out, print_json, print_table, say
from trainport.client import Client
from trainport.reports import ClassScores, Confusion, Report, WorstRow

CLASSES_SHOWN = 30
CONFUSIONS_SHOWN = 10
ROWS_SHOWN = 10
CELL_CHARACTERS = 100


@connected
def report(client: Client, job_id: JobId, as_json: Json = False) -> None:
    """Show a job's scores beside a baseline's, by class, and its worst validation rows."""
    (print_json if as_json else show)(client.report(job_id))


@connected
def evaluate(
    client: Client,
    job_id: JobId,
    dataset_id: Annotated[
        str, typer.Argument(metavar="DATASET", help="An upload's id, from `trainport upload`.")
    ],
    as_json: Json = False,
) -> None:
    """Show the same report for all rows of another upload."""
    with err.status("Scoring the rows"):
        found = client.evaluate(job_id, dataset_id)
    (print_json if as_json else show)(found)


def show(found: Report) -> None:
    for warning in found.warnings:
        say(err, f"Warning: {warning.message}", "yellow")
    rows = f"{found.rows:,} {'users' if found.task == 'ranking' else 'rows'}"
    say(out, f"{found.task} on {rows}, with the weights of epoch {found.epoch}\n")
    baseline = found.baseline
    metrics = found.metrics | ({} if found.loss is None else {"val_loss": found.loss})
    print_table(
        ["METRIC", "MODEL", "BASELINE" if baseline else ""],
        (
            [name, _text(value), _text(baseline.metrics.get(name)) if baseline else ""]
            for name, value in metrics.items()
        ),
    )
    if baseline:
        constant = "" if baseline.prediction is None else f": {_text(baseline.prediction)}"
        say(out, f"The baseline is {baseline.description}{constant}", "dim")
    if residuals := found.residuals:
        figures = map(_text, (residuals.mean, residuals.std, residuals.r2))
        say(out, "\nActual less predicted: mean {}, deviation {}. R2 {}".format(*figures))
    if found.classes:
        _show_classes(found.classes)
    if found.confusion:
        _show_confusion(found.confusion)
    if found.worst:
        _show_worst(found.worst[:ROWS_SHOWN])


def _show_classes(classes: list[ClassScores]) -> None:
    say(out, "")
    if len(classes) > CLASSES_SHOWN:
        say(out, f"The {CLASSES_SHOWN} weakest of {len(classes):,} classes. --json has all.", "dim")
        classes = sorted(classes, key=lambda c: (c.f1 is None, c.f1, -c.support))[:CLASSES_SHOWN]
    print_table(
        ["CLASS", "PRECISION", "RECALL", "F1", "ROWS"],
        ([*map(_text, (c.label, c.precision, c.recall, c.f1, c.support))] for c in classes),
    )


def _show_confusion(confusion: Confusion) -> None:
    labels = confusion.labels
    pairs = [
        (count, actual, predicted)
        for actual, counts in zip(labels, confusion.matrix, strict=False)
        for predicted, count in zip(labels, counts, strict=False)
        if count and actual != predicted
    ]
    if pairs:
        say(out, "")
        most = sorted(pairs, key=lambda pair: -pair[0])[:CONFUSIONS_SHOWN]
        print_table(["MISTAKES", "ACTUAL", "PREDICTED"], ([*map(_text, pair)] for pair in most))


def _show_worst(rows: list[WorstRow]) -> None:
    say(out, "")
    print_table(
        ["WORST", "ERROR", "ACTUAL", "PREDICTED", "VALUES"],
        (
            [
                row.file or (f"row {row.row}" if row.row else ""),
                *map(_text, (row.error, row.actual, row.prediction)),
                _text(", ".join(f"{n}={'-' if v is None else v}" for n, v in row.values.items())),
            ]
            for row in rows
        ),
        wrap=["VALUES"],
    )


def _text(value: JsonValue) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    if len(text) > CELL_CHARACTERS:
        return text[: CELL_CHARACTERS - 1] + "…"
    return "-" if value is None else text
