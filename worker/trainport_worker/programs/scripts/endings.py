"""Tells from the ranks' exit codes and last lines which of them failed first, and why."""

import re
import signal
from collections.abc import Callable, Sequence

from trainport_worker.programs.scripts.rank import Rank
from trainport_worker.runtime.errors import (
    MAX_TRACEBACK_CHARACTERS,
    is_disk_full,
    is_out_of_memory,
    tells_of_lost_peer,
)
from trainport_worker.runtime.messages import Finished, failure

_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_TORCH_LOG = re.compile(r"(\[rank\d+\]:)?\[[WI]\d+ ")
_HEADING = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class Unreachable(Exception):
    """This machine cannot connect to the first."""


def explain(ranks: Sequence[Rank], tidy: Callable[[str], str], *, oom_killed: bool) -> Finished:
    """For ranks of which at least one has failed by itself."""

    def remoteness(rank: Rank) -> tuple[bool, bool, float]:
        return has_lost_peer(rank), rank.was_signalled, rank.exited_at

    # A rank that has raised may still be tidying up when the others are told to end.
    failed = [r for r in ranks if r.exit_code and (not r.was_signalled or _traceback(r))]
    rank = min(failed, key=remoteness)
    code, lines = rank.exit_code or 0, _traceback(rank)
    who = "The script" if len(ranks) == 1 and rank.number == 0 else f"Rank {rank.number}"
    if code == -signal.SIGKILL and oom_killed and not rank.was_signalled:
        message = f"{who} was killed as the machine ran out of memory. Use smaller batches."
        return failure("failed", "out_of_memory", message, rank.number)
    if code < 0 and not lines:
        message = f"{who} was ended by signal {-code} ({signal.strsignal(-code)}). See its log."
        return failure("crashed", "crashed", message, rank.number)
    message = f"{who} exited with code {code}." if code > 0 else f"{who} raised an exception."
    if lines:
        message += f" {_exception(lines)}"
    # What follows a traceback may show that it was caught, and that the cause is another.
    own_lines = [line for line in lines or rank.last_lines if not _TORCH_LOG.match(line)]
    if own_lines and not message.endswith(own_lines[-1]):
        message = f"{message.rstrip('.:')}. Its last line: {own_lines[-1].strip()}"
    trace = tidy("\n".join(lines) + "\n")[-MAX_TRACEBACK_CHARACTERS:] if lines else None
    echo = has_lost_peer(rank)
    finished = failure(
        "crashed" if echo else "failed",
        _code_of(rank, lines),
        tidy(message),
        rank.number,
        trace,
    )
    return finished.model_copy(update={"peer_lost": echo})


def _code_of(rank: Rank, lines: list[str]) -> str:
    """A traceback that the script caught and printed says nothing of why it ended."""
    error = Exception(_exception(lines) if rank.has_raised else "")
    if is_out_of_memory(error):
        return "out_of_memory"
    return "disk_full" if is_disk_full(error) else "user_code"


def has_lost_peer(rank: Rank) -> bool:
    lines = _traceback(rank)
    in_torch = any("torch/" in line for line in lines)
    return in_torch and tells_of_lost_peer(_exception(lines))


def _traceback(rank: Rank) -> list[str]:
    """The last one, with its causes. Python ends with 1 after one, unless a signal comes first."""
    if rank.exit_code not in (1, -signal.SIGABRT) and not rank.was_signalled:
        return []
    lines = [_RANK_PREFIX.sub("", line) for line in rank.last_lines]
    starts = [
        index
        for index, line in enumerate(lines)
        if line.endswith(_HEADING)
        and not line.startswith("Original ")  # A DataLoader quotes that of its worker.
        and not (index and lines[index - 1].startswith(_CHAINED))
    ]
    if starts:
        own = [line for line in lines[starts[-1] + 1 :] if "<frozen runpy>" not in line]
        return [_HEADING, *filter(str.strip, own)]
    # A syntax error has no heading, and a very long traceback has lost its own.
    frames = [index for index, line in enumerate(lines) if re.match(r'  File ".*\d(,|$)', line)]
    return lines[frames[0] :] if frames and rank.exit_code == 1 else []


def _exception(lines: list[str]) -> str:
    last_frame = max((i for i, line in enumerate(lines) if line.startswith('  File "')), default=0)
    return next((line for line in lines[last_frame:] if not line.startswith(" ")), "")
