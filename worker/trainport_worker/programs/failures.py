"""Says what an exception in a rank means for its job."""

import re
import sys
from pathlib import Path

import torch

from trainport.protocol import Exited, Outcome
from trainport.resources import JobError
from trainport_worker.runtime.blame import Blame
from trainport_worker.runtime.errors import (
    MAX_TRACEBACK_CHARACTERS,
    JobFailure,
    disk_full_message,
    is_disk_full,
    is_out_of_memory,
    tells_of_lost_peer,
)
from trainport_worker.runtime.messages import Finished

_MAX_MESSAGE_CHARACTERS = 2000
_DEVICE_FAULT = re.compile(r"uncorrectable (ECC|NVLink) error|is/are busy or unavailable")
# A GPU that is failing gives this, and so can a job's own kernel.
_DOUBTFUL_FAULT = "unspecified launch failure"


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
    elif is_disk_full(error):
        code, message = "disk_full", f"{disk_full_message(scratch_dir.parent)} {summary}"
    elif isinstance(error, RuntimeError) and tells_of_lost_peer(summary):
        outcome, peer_lost = "crashed", True
        code, message = "crashed", f"Rank {rank} lost its connection to another rank. {summary}"
    elif code := _gpu_fault(error):
        outcome = "crashed"
        message = f"The GPU of rank {rank} failed. See nvidia-smi. {summary}"
    else:
        code = "user_code" if blame.culprit(error) else "training_error"
        message = _advice(error) + summary
    details = blame.traceback(error.__cause__ or error if isinstance(error, JobFailure) else error)
    print(_storable(details), end="", file=sys.stderr)
    job_error = JobError(
        code=code,
        message=_storable(message)[:_MAX_MESSAGE_CHARACTERS],
        rank=rank,
        traceback=_storable(details)[-MAX_TRACEBACK_CHARACTERS:],
    )
    return Finished(exit=Exited(outcome=outcome, error=job_error), peer_lost=peer_lost)


def _gpu_fault(error: BaseException) -> str:
    """The code, if the GPU or its links failed, so that another attempt may succeed."""
    words = str(error) if isinstance(error, RuntimeError) else ""
    return (
        "device_unusable" if _DEVICE_FAULT.search(words) else "crashed" * (_DOUBTFUL_FAULT in words)
    )


def _advice(error: BaseException) -> str:
    """For a model that passed its check, which is made on the plain module."""
    if isinstance(error, StopIteration) and " in replica " in str(error):
        return (
            "Under dp on GPUs a model's `parameters()` is empty. Take the device and the type from "
            "the input, or use ddp. "
        )
    if "mixed torch.Tensor and DTensor" in str(error):
        return (
            "Under fsdp a block's weights are whole only inside its `forward`. List the other "
            "blocks as `self.fsdp_blocks = [...]`, or use ddp. "
        )
    if "modified by an inplace operation" in str(error):
        return (
            "Under activation_checkpointing a block's input must stay as it is. Use inplace=False "
            "in the block's first layer, and `x = x + y` for `x += y`. "
        )
    return ""


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
