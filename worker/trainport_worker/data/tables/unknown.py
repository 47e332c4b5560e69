"""Says how much of the data is lost on a model that was fitted to other data."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from trainport_worker.runtime.context import Context

_WORTH_A_WARNING = 0.01


def unknown_share(column: pa.ChunkedArray, known: Sequence[str | None]) -> float:
    cells = column.cast(pa.string()).drop_null()
    found = pc.sum(pc.is_in(cells, pa.array(known, pa.string()))).as_py() or 0
    return (len(cells) - found) / max(1, len(cells))


def warn_of_unknown(shares: dict[str, float], context: Context) -> None:
    """`shares` are by column."""
    worst = sorted(shares, key=shares.__getitem__, reverse=True)[:5]
    if found := [f"{shares[n]:.0%} in {n!r}" for n in worst if shares[n] >= _WORTH_A_WARNING]:
        context.warn(
            "unknown_values",
            f"Values that the job of init_from never saw are not told apart: {', '.join(found)}. "
            "To learn them, train without init_from.",
        )
