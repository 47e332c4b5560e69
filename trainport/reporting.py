"""How a script tells Trainport of an epoch. It imports nothing heavy, and is harmless elsewhere."""

import json
import os
import select
from typing import SupportsFloat, SupportsIndex

PIPE_VARIABLE = "TRAINPORT_REPORT_PIPE"
MAX_EPOCH = 1_000_000
MAX_NAME_CHARACTERS = 64


def report(*, epoch: SupportsIndex, **values: SupportsFloat | None) -> None:
    """Record an epoch's `loss`, `val_loss`, `lr`, `samples` and any metrics of your own.

    `epochs` is the total, for the progress bar. A value is a number or a tensor of one element.
    Calls for the same epoch add up. Outside Trainport the values are checked and dropped.
    """
    if not hasattr(epoch, "__index__") or not 0 <= (number := epoch.__index__()) <= MAX_EPOCH:
        raise ValueError(f"epoch must be a whole number up to {MAX_EPOCH:,}, not {epoch!r}.")
    numbers = {name: _number(name, value) for name, value in values.items() if value is not None}
    if not (pipe := os.environ.get(PIPE_VARIABLE)):
        return
    # Writes of up to PIPE_BUF are never torn apart by those of another thread or process.
    lines = [json.dumps([number, numbers]) + "\n"]
    if len(lines[0]) > select.PIPE_BUF:
        lines = [json.dumps([number, {name: value}]) + "\n" for name, value in numbers.items()]
    with open(pipe, "wb", buffering=0) as file:  # noqa: PTH123
        for line in lines:
            file.write(line.encode())


def _number(name: str, value: SupportsFloat) -> float:
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise ValueError(f"Give {name!r} a printable name of up to {MAX_NAME_CHARACTERS} letters.")
    try:
        # `item` spares a tensor with a gradient torch's warning.
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be one number, not {value!r:.80}.") from None
