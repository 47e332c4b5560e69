"""What the commands that send a user's file share: its source, its flags and a progress bar."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from trainport.cli import views
from trainport.cli.options import flag
from trainport.cli.output import Failure, err
from trainport.client.forms import OnProgress, Reading
from trainport.errors import TrainportError


def _reading(name: str, metavar: str | None, help: str, **options: Any) -> Any:
    return flag(name, metavar=metavar, help=help, rich_help_panel="Reading a table", **options)


Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        envvar="TRAINPORT_HEADER",
        show_envvar=False,
        help="Whether the first row names the columns.",
        rich_help_panel="Reading a table",
    ),
]
Columns = Annotated[str | None, _reading("--columns", "A,B", "Names for all columns, in order.")]
Types = Annotated[
    list[str] | None,
    _reading("--types", "A:TYPE,B:TYPE", "Each number, category, text or datetime."),
]
Missing = Annotated[
    list[str] | None, _reading("--missing", "A,B", "More spellings of a missing value.")
]
Delimiter = Annotated[str | None, _reading("--delimiter", "CHAR", "Such as ';' or tab.")]
Encoding = Annotated[str | None, _reading("--encoding", "NAME", "Such as cp1252 or gbk.")]
Decimal = Annotated[Literal[".", ","] | None, _reading("--decimal", ".|,", "The decimal mark.")]
DateOrder = Annotated[
    Literal["dmy", "mdy", "ymd"] | None, _reading("--date-order", None, "How to read 01/02/2024.")
]
SkipRows = Annotated[int | None, _reading("--skip-rows", "N", "The lines above the table.", min=0)]
Sheet = Annotated[str | None, _reading("--sheet", "NAME", "The sheet of a workbook.")]

_OPTION = re.compile(f"`({'|'.join(Reading.__annotations__)}|keep)`")


def reading_options(flags: dict[str, Any]) -> Reading:
    """Those of a command's arguments that say how to read a table."""
    given = {name: flags.get(name) for name in Reading.__annotations__}
    return cast(Reading, {k: ",".join(v) if isinstance(v, list) else v for k, v in given.items()})


def in_flags(message: str) -> str:
    """A message of the service, with the API's options spelt as this command's flags."""
    return _OPTION.sub(lambda match: _flag_for(match[1]), message)


def _flag_for(option: str) -> str:
    return "--" + option.replace("_", "-")


@contextmanager
def restating_refusals(source: str) -> Iterator[None]:
    try:
        yield
    except TrainportError as refusal:
        if not refusal.errors:
            raise
        faults = []
        for error in refusal.errors:
            field = error.field.partition(".")[0]
            where = _flag_for(field)
            if field in ("file", "path", "url"):
                where = "standard input" if source == "-" else source
            faults.append(f"{where}: {in_flags(error.message)}")
        raise Failure("\n".join(faults)) from refusal


@contextmanager
def on_disk(source: str) -> Iterator[Path]:
    """`source` as a path. A pipe is saved first, as it has no length and cannot be read twice."""
    path = Path(source)
    if source != "-" and not path.is_fifo():
        if not source:
            raise Failure("The path is empty. Name a file or a folder.")
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch) / "standard input"
        with sys.stdin.buffer if source == "-" else path.open("rb") as pipe, saved.open("wb") as to:
            shutil.copyfileobj(pipe, to)
        yield saved


@contextmanager
def sending(first: str, then: str) -> Iterator[OnProgress]:
    """In a terminal, a bar for the bytes, with a spinner for the work before and after them."""
    columns = [SpinnerColumn(), TextColumn("{task.description}"), BarColumn(bar_width=30)]
    with Progress(
        *columns,
        TextColumn("{task.fields[detail]}"),
        console=err,
        transient=True,
        redirect_stdout=False,
        disable=not err.is_interactive,
    ) as bar:
        task = bar.add_task(first, total=None, detail="")

        def show(sent: int, total: int) -> None:
            nonlocal task
            if sent == total:
                bar.remove_task(task)
                task = bar.add_task(then, total=None, detail="")
                return
            detail = f"{decimal(sent)} of {decimal(total)}"
            if seconds := bar.tasks[0].time_remaining:
                detail += f", {views.duration(seconds)} left"
            bar.update(task, description="Sending", completed=sent, total=total, detail=detail)

        yield show
