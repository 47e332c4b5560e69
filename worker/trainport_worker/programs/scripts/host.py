"""The one process on each machine that stands in for a script before the agent.

    supervisor -> host -> torchrun -> a shim for each rank -> the script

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
from trainport.script_spec import HIDDEN, SHORTEST_HIDDEN
from trainport_worker.programs.scripts.endings import Unreachable
from trainport_worker.programs.scripts.environments import python_for
from trainport_worker.programs.scripts.epochs import Epochs, Position
from trainport_worker.programs.scripts.folders import OUTPUT
from trainport_worker.programs.scripts.inputs import Layout, lay_out_dataset, lay_out_project
from trainport_worker.programs.scripts.launching import launch
from trainport_worker.programs.scripts.logged import EventFiles
from trainport_worker.programs.scripts.printed import LineReader
from trainport_worker.programs.scripts.project import Project
from trainport_worker.programs.scripts.rank import Rank
from trainport_worker.programs.scripts.saving import Saving
from trainport_worker.programs.scripts.snapshots import Snapshots
from trainport_worker.programs.scripts.watch import Watch
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import JobFailure, disk_full_message, is_disk_full
from trainport_worker.runtime.messages import Finished, ScriptRequest, failure


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = ScriptRequest.model_validate_json(channel.read_line())
    hide = _hider(request.env.values())
    try:
        finished = _run(request, channel, hide)
    except JobFailure as error:
        finished = failure("failed", error.code, hide(str(error)))
    except Unreachable as error:
        # The other side may just have ended, for a reason of its own.
        exited = failure("crashed", "unreachable", str(error)).exit
        finished = Finished(exit=exited, peer_lost=True)
    except Exception as error:
        if is_disk_full(error):
            finished = failure("failed", "disk_full", disk_full_message(request.scratch_dir))
        else:
            message = hide(f"The worker could not run the script: {error!r:.2000}")
            finished = failure("crashed", "crashed", message, None, hide(traceback.format_exc()))
    channel.finish(finished)


def _run(request: ScriptRequest, channel: Channel, hide: Callable[[str], str]) -> Finished:
    script, pipes = request.spec.script, request.scratch_dir / "pipes"

    def say(text: str) -> None:
        channel.send(Logged(rank=request.ranks[0], text=hide(text)[:10_000]))

    with channel.busy():
        reader = LineReader(script.metric_patterns, channel.warn)
        project, workdir, entry = lay_out_project(request)
        python = python_for(request, project, say)
        snapshots = Snapshots(request.scratch_dir, request.last_checkpoint, channel)
        checkpoint = request.files.checkpoint
        layout = Layout(request, project, say)
        layout.add_inputs()
        restored = layout.restore()
        position = Position.model_validate_json(restored or "{}")
        if checkpoint:
            position = snapshots.restore(checkpoint[0])
        files = Project.begin(request.scratch_dir, project, script.keep, layout.saved)
        plan = {
            "command": [str(python), *entry, *script.args],
            "folder": str(workdir),
            "env": _environment(request, python, project, workdir, snapshots.folder),
            "pipe": PIPE_VARIABLE,
        }
    pipes.mkdir(0o700)
    with channel.busy():
        event_files = EventFiles(request.scratch_dir, position.curve.tags, channel.warn)
    (pipes / "launch.json").write_text(json.dumps(plan))
    ranks = [Rank(number, index, pipes) for index, number in enumerate(request.ranks)]
    os.environ.setdefault("OMP_NUM_THREADS", str(request.threads))
    launcher = launch(request, pipes, channel)
    if request.node == 0:
        # Which epochs a script repeats after its checkpoint, only the script knows.
        is_afresh = not (checkpoint or layout.saved)
        channel.send(Started(epochs_done=0, progress=position.progress, voids=is_afresh))

    def tidy(text: str) -> str:
        return hide(text).replace(f"{workdir}/./", "").replace(f"{project}/", "")

    epochs = Epochs(position, channel.send)
    saving = Saving(request, channel, files, ranks, epochs)
    watch = Watch(
        request,
        channel,
        launcher,
        ranks,
        snapshots,
        saving,
        epochs,
        event_files,
        hide=hide,
        tidy=tidy,
    )
    return asyncio.run(watch.run(reader))


def _environment(
    request: ScriptRequest, python: Path, project: Path, workdir: Path, kept: Path
) -> dict[str, str]:
    """What the script gets on top of the worker's own variables and torchrun's."""
    output = request.scratch_dir.resolve() / OUTPUT
    output.mkdir()

    def before(name: str, *folders: Path) -> str:
        rest = request.env.get(name, os.environ.get(name))
        return os.pathsep.join(filter(None, [*map(str, dict.fromkeys(folders)), rest]))

    usual = {
        "PYTHON_EXEC": str(python),  # What a `torchrun` that the script starts will run.
        "TMPDIR": _short_path_to(request.scratch_dir / "tmp"),
        "PWD": str(workdir),
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "PYTHONFAULTHANDLER": "1",
        "OPENBLAS_NUM_THREADS": str(request.threads),
    }
    fixed = {
        # An environment for requirements lacks the commands of the worker's packages.
        "PATH": before("PATH", python.parent, Path(sys.executable).parent),
        "PYTHONPATH": before("PYTHONPATH", *filter(Path.is_dir, [project, project / "src"])),
        "TRAINPORT_JOB_ID": request.job_id,
        "TRAINPORT_ATTEMPT": str(request.attempt),
        "TRAINPORT_DATASET_DIR": str(lay_out_dataset(request).resolve()),
        "TRAINPORT_OUTPUT_DIR": str(output),
        "TRAINPORT_CHECKPOINT_DIR": str(kept),
    }
    return usual | request.env | fixed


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
