"""The command that uses a job's model."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from trainport.cli import transfer
from trainport.cli.connected import connected
from trainport.cli.options import Json, flag
from trainport.cli.output import Failure, err, harmless, out, print_json, print_table, say
from trainport.client import Client
from trainport.client.results import Predicting
from trainport.data_resources import Prediction

ROWS_SHOWN = 100
CELL_CHARACTERS = 60


def _writing(name: str, metavar: str, text: str) -> Any:
    return flag(name, metavar=metavar, help=text, rich_help_panel="For a language model")


@connected
def predict(
    client: Client,
    job_id: Annotated[
        str, typer.Argument(metavar="JOB", help="A job's id, or an endpoint's name.")
    ],
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATH]",
            help="A table, an image, a folder or zip of them, an .npz, or - for standard input.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, flag("--prompt", "-p", metavar="TEXT", help="One text, in place of PATH.")
    ] = None,
    keep: Annotated[
        list[str] | None, flag("--keep", metavar="A,B", help="Columns to copy into the result.")
    ] = None,
    output: Annotated[
        str | None,
        # Not TRAINPORT_OUTPUT, which is the folder for `download`.
        typer.Option(
            "--output",
            "-o",
            envvar="TRAINPORT_PREDICT_OUTPUT",
            metavar="FILE",
            help="Save as CSV; - for standard output.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, _writing("--max-tokens", "N", "The most new tokens; by default 256.")
    ] = None,
    temperature: Annotated[
        float | None, _writing("--temperature", "T", "0, the default, takes the likeliest token.")
    ] = None,
    top_p: Annotated[
        float | None, _writing("--top-p", "P", "Draw from the likeliest tokens that sum to this.")
    ] = None,
    stop: Annotated[
        list[str] | None, _writing("--stop", "TEXT", "A text that ends the answer. May repeat.")
    ] = None,
    seed: Annotated[int | None, _writing("--seed", "N", "Makes the draws repeat.")] = None,
    base: Annotated[
        bool,
        flag("--base", help="Ask the base model instead.", rich_help_panel="For a language model"),
    ] = False,
    header: transfer.Header = None,
    columns: transfer.Columns = None,
    types: transfer.Types = None,
    missing: transfer.Missing = None,
    delimiter: transfer.Delimiter = None,
    encoding: transfer.Encoding = None,
    decimal: transfer.Decimal = None,
    date_order: transfer.DateOrder = None,
    skip_rows: transfer.SkipRows = None,
    sheet: transfer.Sheet = None,
    as_json: Json = False,
) -> None:
    """Predict for each row or image with a job's model, or have a language model answer."""
    options: Predicting = {
        **transfer.reading_options(locals()),
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "stop": stop,
        "seed": seed,
        "base": base or None,
    }
    kept = ",".join(keep or ())
    if (path is None) == (prompt is None):
        raise Failure("Give either a PATH or a --prompt.")
    if path and " " in path and not Path(path).suffix[1:].isalnum() and not os.path.lexists(path):
        raise Failure(f"{path} does not exist. Check the path, or give a text as --prompt.")
    if output is not None and (output.lower().endswith(".json") or (as_json and output == "-")):
        raise Failure("--output writes CSV. For JSON, give --json and redirect standard output.")
    with (
        nullcontext() if path is None else transfer.restating_refusals(path),
        nullcontext([prompt]) if path is None else transfer.on_disk(path) as source,
        tempfile.TemporaryDirectory() as scratch,
    ):
        with transfer.sending("Preparing", "Predicting") as show:
            if output is None:
                rows = client.predict(job_id, source, keep=kept, on_progress=show, **options)
            else:
                to = Path(scratch) / "result.csv" if _is_stream(output) else Path(output)
                client.predict_to_csv(job_id, source, to, keep=kept, on_progress=show, **options)
        if output is None:
            _print(rows, as_json)
        elif _is_stream(output):
            _pour(to, output)
        else:
            print_json({"path": output}) if as_json else say(out, output)


def _is_stream(output: str) -> bool:
    """A device or a pipe is written to, where a file would be replaced."""
    path = Path(output)
    return output in ("-", "/dev/stdout") or path.is_char_device() or path.is_fifo()


def _pour(saved: Path, output: str) -> None:
    if output not in ("-", "/dev/stdout"):
        with saved.open("rb") as source, Path(output).open("wb") as sink:
            shutil.copyfileobj(source, sink)
        return
    is_terminal = sys.stdout.isatty()
    with saved.open(encoding="utf-8", newline=None if is_terminal else "") as lines:
        sys.stdout.writelines(map(harmless, lines) if is_terminal else lines)


def _print(rows: list[Prediction], as_json: bool) -> None:
    if as_json:
        print_json([row.model_dump(exclude_unset=True) for row in rows])
        return
    if len(rows) == 1 and _is_written(rows[0]) and not rows[0].model_extra:
        print(harmless(str(rows[0].prediction)))
        if rows[0].finish_reason == "length":
            say(err, "The answer was cut short. --max-tokens allows a longer one.", "dim")
        return
    cells = [_cells(row) for row in rows[:ROWS_SHOWN]]
    headers = list(dict.fromkeys(name for row in cells for name in row))
    table = ([row.get(name, "") for name in headers] for row in cells)
    whole = "finish_reason" if rows and _is_written(rows[0]) else "prediction"
    print_table(headers, table, wrap=[name for name in headers if name != whole])
    if len(rows) > ROWS_SHOWN:
        say(
            err,
            f"These are the first {ROWS_SHOWN} of {len(rows):,}. --output or --json gives all.",
            "dim",
        )


def _is_written(row: Prediction) -> bool:
    """By a language model."""
    return row.finish_reason in ("stop", "length") and row.probabilities is None


def _cells(row: Prediction) -> dict[str, str]:
    cells = {name: _short(value) for name, value in (row.model_extra or {}).items()}
    value = row.prediction
    if isinstance(value, float):
        cells["prediction"] = f"{value:.0f}" if abs(value) >= 1e5 else f"{value:.6g}"
    else:
        cells["prediction"] = str(value) if _is_written(row) else _short(value)
    if row.finish_reason is not None:
        cells["finish_reason"] = _short(row.finish_reason)
    if probability := (row.probabilities or {}).get(str(value)):
        cells["probability" + " " * ("probability" in cells)] = f"{probability:.3f}"
    return cells


def _short(value: object) -> str:
    if isinstance(value, list | dict):
        rounded = json.loads(json.dumps(value), parse_float=lambda n: float(f"{float(n):.4g}"))
        value = json.dumps(rounded, ensure_ascii=False)
    text = "" if value is None else str(value)
    half = CELL_CHARACTERS // 2
    return text if len(text) <= CELL_CHARACTERS else f"{text[:half]}…{text[-half:]}"
