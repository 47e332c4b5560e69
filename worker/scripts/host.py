"""The one process on each machine that stands in for a script before the agent.

    keeper -> host -> torchrun -> a shim for each rank -> the script

It prepares the script's folders and environment, starts it, and then says what a rank would say.
"""

import asyncio
import json
import os
import re
import socket
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from trainport.protocol import Logged, Started
from trainport.reporting import PIPE_VARIABLE
from trainport.script_spec import HIDDEN
from worker.channel import Channel
from worker.faults import JobFailure, disk_full_message, is_disk_full
from worker.messages import Finished, ScriptOrder, failure
from worker.scripts.endings import Unreachable
from worker.scripts.environments import python_for
from worker.scripts.epochs import Epochs, Position
from worker.scripts.folders import OUTPUT
from worker.scripts.inputs import lay_out_dataset, lay_out_project
from worker.scripts.launching import launch
from worker.scripts.printed import LineReader
from worker.scripts.rank import Rank
from worker.scripts.snapshots import Snapshots
from worker.scripts.watch import Watch

SHORTEST_HIDDEN = 6


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    order = ScriptOrder.model_validate_json(channel.read_line())
    hide = _hider(order.env.values())
    try:
        finished = _run(order, channel, hide)
    except JobFailure as error:
        finished = failure("failed", error.code, hide(str(error)))
    except Unreachable as error:
        # The other side may just have ended, for a reason of its own.
        exited = failure("crashed", "unreachable", str(error)).exit
        finished = Finished(exit=exited, peer_lost=True)
    except Exception as error:
        if is_disk_full(error):
            finished = failure("failed", "disk_full", disk_full_message(order.scratch_dir))
        else:
            message = hide(f"The worker could not run the script: {error!r:.2000}")
            finished = failure("crashed", "crashed", message, None, hide(traceback.format_exc()))
    channel.finish(finished)


def _run(order: ScriptOrder, channel: Channel, hide: Callable[[str], str]) -> Finished:
    script, pipes = order.spec.script, order.scratch_dir / "pipes"

    def say(text: str) -> None:
        channel.send(Logged(rank=order.ranks[0], text=hide(text)[:10_000]))

    with channel.busy():
        reader = LineReader(script.metric_patterns, channel.warn)
        project, entry = lay_out_project(order)
        python = python_for(order, project, say)
        snapshots = Snapshots(order.scratch_dir, order.last_checkpoint, channel)
        checkpoint = order.files.checkpoint
        position = snapshots.restore(checkpoint) if checkpoint else Position()
        plan = {
            "command": [str(python), *entry, *script.args],
            "folder": str(project),
            "env": _environment(order, python, project, snapshots.folder),
            "pipe": PIPE_VARIABLE,
        }
    pipes.mkdir(0o700)
    (pipes / "launch.json").write_text(json.dumps(plan))
    ranks = [Rank(number, index, pipes) for index, number in enumerate(order.ranks)]
    os.environ.setdefault("OMP_NUM_THREADS", str(order.threads))
    launcher = launch(order, pipes, channel)
    if order.node == 0:
        # Which epochs a script repeats after its checkpoint, only the script knows.
        started = Started(epochs_done=0, progress=position.progress, voids=checkpoint is None)
        channel.send(started)

    def tidy(text: str) -> str:
        return hide(text).replace(f"{project}/./", "").replace(f"{project}/", "")

    epochs = Epochs(position, channel.send)
    watch = Watch(order, channel, launcher, ranks, snapshots, epochs, hide=hide, tidy=tidy)
    return asyncio.run(watch.run(reader))


def _environment(order: ScriptOrder, python: Path, project: Path, kept: Path) -> dict[str, str]:
    """What the script gets on top of the worker's own variables and torchrun's."""
    output = order.scratch_dir.resolve() / OUTPUT
    output.mkdir()

    def before(name: str, *folders: Path) -> str:
        rest = order.env.get(name, os.environ.get(name))
        return os.pathsep.join(filter(None, [*map(str, dict.fromkeys(folders)), rest]))

    usual = {
        "PYTHON_EXEC": str(python),  # What a `torchrun` that the script starts will run.
        "TMPDIR": _short_path_to(order.scratch_dir / "tmp"),
        "PWD": str(project),
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "PYTHONFAULTHANDLER": "1",
        "OPENBLAS_NUM_THREADS": str(order.threads),
    }
    fixed = {
        # An environment for requirements lacks the commands of the worker's packages.
        "PATH": before("PATH", python.parent, Path(sys.executable).parent),
        "PYTHONPATH": before("PYTHONPATH", *filter(Path.is_dir, [project, project / "src"])),
        "TRAINPORT_JOB_ID": order.job_id,
        "TRAINPORT_ATTEMPT": str(order.attempt),
        "TRAINPORT_DATASET_DIR": str(lay_out_dataset(order).resolve()),
        "TRAINPORT_OUTPUT_DIR": str(output),
        "TRAINPORT_CHECKPOINT_DIR": str(kept),
    }
    return usual | order.env | fixed


def _short_path_to(folder: Path) -> str:
    """A DataLoader's workers put sockets there, whose paths may have only 107 bytes."""
    folder.mkdir()
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_DIRECTORY)}"


def _hider(values: Iterable[str]) -> Callable[[str], str]:
    """Logs travel line by line, so each line of a value is hidden, plain or quoted."""
    lines = {line.strip() for value in values for line in value.splitlines()}
    secrets = {line for line in lines if len(line) >= SHORTEST_HIDDEN}
    secrets |= {quote(secret)[1:-1] for secret in secrets for quote in (repr, json.dumps)}
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))
    return (lambda text: pattern.sub(HIDDEN, text)) if secrets else str
