"""What becomes of a job whose attempt has ended badly. The queue carries it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainport.kinds import is_language
from trainport.memory import in_words
from trainport.memory_choices import may_shard
from trainport.memory_guess import UNKNOWN_BYTES
from trainport.resources import AT_REST, JobError, JobWarning
from trainport.script_spec import AnyResolved
from trainport.spec import ResolvedSpec
from trainport_service import events
from trainport_service.database.change import Change
from trainport_service.jobs import attempts, machine_faults, memory
from trainport_service.scheduling.lanes import demand_of
from trainport_service.scheduling.model import KnownWorker
from trainport_service.tables import AssignmentRow, JobRow

MAX_BACK_OFF_SECONDS = 30


@dataclass(frozen=True)
class Retry:
    spec: AnyResolved
    reason: str
    error: JobError | None = None
    delay_seconds: int = 0
    avoid: tuple[str, ...] = ()
    """See `Demand.avoid`."""


@dataclass(frozen=True)
class Failure:
    spec: AnyResolved
    error: JobError
    reason: str | None = None


def after_crash(job: JobRow, spec: AnyResolved, error: JobError) -> Retry | Failure:
    job.faults += 1
    job.faults_since_checkpoint += 1
    if job.faults >= spec.max_attempts and not _is_to_stop(job):
        reason = f"max_attempts ({job.faults}) is used up. Resume the job to try again."
        return Failure(spec, error, reason)
    repeats = job.faults_since_checkpoint - 1
    delay = min(2 ** (repeats - 1), MAX_BACK_OFF_SECONDS) if repeats else 0
    reason = f"Attempt {job.attempt} ended as {error.code}."
    return Retry(spec, f"{reason} Backing off for {delay} s." if delay else reason, error, delay)


def after_machine_fault(
    change: Change, job: JobRow, spec: AnyResolved, error: JobError, *, had_begun: bool
) -> Retry | Failure:
    """This does not count towards `max_attempts`. Call it before the attempt is closed."""
    spec = machine_faults.with_all_undecided(job, spec)
    trail = machine_faults.trail_of(change.session, job)
    if had_begun and not _is_to_stop(job) and machine_faults.is_to_blame(change, job, spec, trail):
        return Failure(spec, machine_faults.final_error(error, trail))
    reason = f"Attempt {job.attempt} was handed back ({error.code})."
    return Retry(spec, reason, error, avoid=trail.full_workers)


def after_out_of_memory(
    change: Change, job: JobRow, spec: AnyResolved, error: JobError, *, in_training: bool
) -> Retry | Failure:
    """Each time, the next of: half the rows, activation checkpointing, fsdp, larger devices."""
    if not isinstance(spec, ResolvedSpec):  # A script's batches are its own.
        return Failure(spec, error)
    parts = attempts.parts(change.session, job.id, job.attempt)
    size = spec.micro_batch_size or spec.batch_size
    changes: dict[str, object] = {}
    if in_training and size > 1:
        changes["micro_batch_size"] = half = math.ceil(size / 2)
        step = f"micro_batch_size goes from {size} to {half}."
        step += " The result now differs from that of an undisturbed run." * spec.deterministic
    elif in_training and spec.activation_checkpointing is None:
        changes["activation_checkpointing"] = True
        step = "activation_checkpointing is turned on. Steps take longer, with the same result."
    elif may_shard(spec, sum(len(part.devices) for part in parts)):
        changes["parallel"] = spec.parallel.model_copy(update={"strategy": "fsdp"})
        step = "the strategy goes from ddp to fsdp, which spreads the model over the devices."
    elif too_small := _outgrown(job, spec, parts, memory.all_workers(change.session)):
        job.too_small_bytes = too_small
        step = f"the job goes on where each GPU has more than {in_words(too_small)}."
    elif in_training and _is_to_stop(job):
        step = ""
    else:
        return Failure(spec, _with_advice(spec, error) if in_training else error)
    is_first = all(warning.code != "out_of_memory" for warning in job.warnings)
    if is_first and job.memory_profile is None:  # An estimate may spare it the next few tries.
        job.guessed_bytes = UNKNOWN_BYTES
    if step:
        warning = JobWarning(code="out_of_memory", message=f"Memory ran out, so {step}")
        events.warn(change, job, warning)
    reason = f"Attempt {job.attempt} ran out of memory."
    return Retry(spec.model_copy(update=changes), reason, error)


def _is_to_stop(job: JobRow) -> bool:
    return job.desired in AT_REST


def _outgrown(
    job: JobRow, spec: ResolvedSpec, parts: Sequence[AssignmentRow], workers: list[KnownWorker]
) -> int | None:
    """The memory of the attempt's smallest GPU, if the cluster has enough larger ones."""
    gpus = {worker.id: worker.memory for worker in workers if worker.accelerator == "cuda"}
    sizes = [
        size
        for part in parts
        for index, size in enumerate(gpus.get(part.worker_id, ()))
        if size and index in part.devices
    ]
    if not sizes:
        return None
    present = [worker for worker in workers if not worker.long_gone and all(worker.memory)]
    larger = replace(demand_of(job, spec), more_than=min(sizes), accelerator="cuda", folders=())
    return min(sizes) if memory.has_a_place(larger, present) else None


def _with_advice(spec: ResolvedSpec, error: JobError) -> JobError:
    savers = ["activation_checkpointing"] * (not spec.activation_checkpointing)
    if is_language(spec.task):
        unused = [f"model.{name}" for name in ("lora", "quantize") if not getattr(spec.model, name)]
        savers += ["a lower dataset.max_length", *unused, "a smaller model"]
    else:
        savers.append("a smaller model or dataset.image_size")
    savers += ["a 16-bit precision"] * (spec.precision in ("fp32", "tf32"))
    spread = "more devices" if spec.parallel.strategy == "fsdp" else "fsdp on several devices"
    message = (
        f"Memory ran out even with micro_batch_size 1. Use {', '.join(savers)}, {spread}, or a "
        f"device with more memory. {error.message}"
    )
    return error.model_copy(update={"code": "out_of_memory", "message": message})
