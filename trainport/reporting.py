"""How a script tells Trainport its numbers. It imports nothing heavy, and is harmless elsewhere."""

import json
import os
import select
from typing import SupportsFloat, SupportsIndex

PIPE_VARIABLE = "TRAINPORT_REPORT_PIPE"
MAX_EPOCH = 1_000_000
MAX_STEP = 10**15
MAX_NAME_CHARACTERS = 64


def report(
    *,
    epoch: SupportsIndex | None = None,
    step: SupportsFloat | None = None,
    **values: SupportsFloat | None,
) -> None:
    """Record a step's or an epoch's `loss`, `val_loss`, `lr` and any metrics of your own.

    `step` counts through the whole run. `steps` and `epochs` are totals, for the progress bar. A
    value is a number or a tensor of one element. Calls for the same step or epoch add up. Outside
    Trainport the values are checked and dropped.
    """
    if epoch is None and step is None:
        raise ValueError("Give a step, an epoch or both, as in report(step=100, loss=0.4).")
    number = epoch.__index__() if epoch is not None and hasattr(epoch, "__index__") else None
    if epoch is not None and (number is None or not 0 <= number <= MAX_EPOCH):
        raise ValueError(f"epoch must be a whole number up to {MAX_EPOCH:,}, not {epoch!r}.")
    place = {} if step is None else {"step": _number("step", step)}
    if epoch is None and not (place["step"].is_integer() and 0 <= place["step"] <= MAX_STEP):
        raise ValueError(f"step must be a whole number from 0 to {MAX_STEP:,}, not {step!r}.")
    numbers = {name: _number(name, value) for name, value in values.items() if value is not None}
    if not (pipe := os.environ.get(PIPE_VARIABLE)):
        return
    # Writes of up to PIPE_BUF are never torn apart by those of another thread or process.
    lines = [json.dumps([number, place | numbers]) + "\n"]
    if len(lines[0]) > select.PIPE_BUF:
        lines = [json.dumps([number, place | {name: numbers[name]}]) + "\n" for name in numbers]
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
