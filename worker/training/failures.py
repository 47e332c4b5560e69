"""Says what an exception in a rank means for its job."""

import re
import traceback
from pathlib import Path

import torch

from trainport.protocol import Exited, Outcome
from trainport.resources import JobError
from worker.faults import JobFailure, disk_full_message, is_disk_full
from worker.messages import Finished

_MAX_MESSAGE_CHARACTERS = 2000
_MAX_TRACEBACK_CHARACTERS = 20_000
# Only CUDA's own allocator has an exception class for this.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|out of memory|bad_alloc|_ALLOC_FAILED"
    r"|could not create a primitive$"
)
_PEER_LOST = re.compile(
    r"Connection (closed|reset) by|Broken pipe|remote process exited|Connection refused"
)


def explain(error: BaseException, rank: int, scratch_dir: Path, *, training: bool) -> Finished:
    summary = "".join(traceback.format_exception_only(error)).strip()
    outcome: Outcome = "failed"
    peer_lost = False
    if isinstance(error, JobFailure):
        code, message = error.code, str(error)
    elif isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(summary):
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
    elif isinstance(error, RuntimeError) and _PEER_LOST.search(summary):
        outcome, peer_lost = "crashed", True
        code, message = "crashed", f"Rank {rank} lost its connection to another rank. {summary}"
    else:
        code, message = "training_error", summary
    details = "".join(traceback.format_exception(error))
    job_error = JobError(
        code=code,
        message=_storable(message)[:_MAX_MESSAGE_CHARACTERS],
        rank=rank,
        traceback=_storable(details)[-_MAX_TRACEBACK_CHARACTERS:],
    )
    return Finished(exit=Exited(outcome=outcome, error=job_error), peer_lost=peer_lost)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
