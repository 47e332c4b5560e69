"""Says what an exception in a rank means for its job."""

import sys
from pathlib import Path

import torch

from trainport.protocol import Exited, Outcome
from trainport.resources import JobError
from worker.custom.blame import Blame
from worker.faults import (
    MAX_TRACEBACK_CHARACTERS,
    JobFailure,
    disk_full_message,
    is_disk_full,
    is_out_of_memory,
    tells_of_lost_peer,
)
from worker.messages import Finished
from worker.training.hardware import is_device_fault, replica_advice

_MAX_MESSAGE_CHARACTERS = 2000


def explain(error: BaseException, rank: int, scratch_dir: Path, *, training: bool) -> Finished:
    """It also writes the traceback to the log."""
    blame = Blame(scratch_dir)
    summary = blame.summary(error)
    outcome: Outcome = "failed"
    peer_lost = False
    if isinstance(error, JobFailure):
        code, message = error.code, str(error)
    elif isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
        code, message = "out_of_memory", f"Rank {rank} ran out of memory. {summary}"
        if training:
            outcome = "out_of_memory"
        else:
            message = (
                "The model and its data do not fit in memory, whatever the batch size. Use a "
                f"smaller model, less data or a larger device. {summary}"
            )
    elif is_disk_full(error) and "/dev/shm" not in summary:
        code, message = "disk_full", disk_full_message(scratch_dir.parent)
    elif isinstance(error, RuntimeError) and tells_of_lost_peer(summary):
        outcome, peer_lost = "crashed", True
        code, message = "crashed", f"Rank {rank} lost its connection to another rank. {summary}"
    elif is_device_fault(error):
        outcome = "crashed"
        code, message = "crashed", f"The GPU of rank {rank} failed. See nvidia-smi. {summary}"
    else:
        code = "user_code" if blame.culprit(error) else "training_error"
        message = replica_advice(error) + summary
    details = blame.traceback(error.__cause__ or error if isinstance(error, JobFailure) else error)
    print(_storable(details), end="", file=sys.stderr)
    job_error = JobError(
        code=code,
        message=_storable(message)[:_MAX_MESSAGE_CHARACTERS],
        rank=rank,
        traceback=_storable(details)[-MAX_TRACEBACK_CHARACTERS:],
    )
    return Finished(exit=Exited(outcome=outcome, error=job_error), peer_lost=peer_lost)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
