"""Completes a job's `parallel`, and what depends on the devices that it is given."""

import math

from trainport.refusal import Refusal
from trainport.spec import (
    Accelerator,
    JobSpec,
    ParallelSpec,
    Precision,
    ResolvedParallel,
    ResolvedSpec,
    Strategy,
)


def resolve_parallel(parallel: ParallelSpec, job: JobSpec) -> ResolvedParallel:
    devices = parallel.devices
    if ids := parallel.device_ids:
        if len(set(ids)) < len(ids):
            raise Refusal("parallel.device_ids", "A device is named twice. Name each once.")
        if devices not in (None, len(ids)):
            raise Refusal(
                "parallel.devices", f"device_ids names {len(ids)} devices. Remove `devices`."
            )
        devices = len(ids)
    devices = devices or ("all" if parallel.strategy in ("dp", "ddp") else 1)
    if parallel.strategy == "single" and devices != 1:
        raise Refusal("parallel.strategy", "single runs on one device. Use ddp or dp for more.")
    if parallel.strategy == "dp" and (job.compile or job.deterministic):
        wish = "compile" if job.compile else "deterministic"
        raise Refusal("parallel.strategy", f"dp cannot run with `{wish}`. Use ddp.")
    return ResolvedParallel.model_validate(dict(parallel) | {"devices": devices})


def strategy_on(parallel: ParallelSpec, devices: int) -> Strategy:
    if parallel.strategy == "auto":
        return "single" if devices == 1 else "ddp"
    return parallel.strategy


def place(
    spec: ResolvedSpec, *, devices: int, accelerator: Accelerator, has_bf16: bool
) -> ResolvedSpec:
    """Fill in what depends on the hardware. What an earlier placement decided stays."""
    ranks = devices if strategy_on(spec.parallel, devices) == "ddp" else 1
    best: Precision = "bf16" if has_bf16 else "fp16" if accelerator == "cuda" else "fp32"
    decided = {
        "parallel": spec.parallel.model_copy(update={"devices": devices}),
        "micro_batch_size": spec.micro_batch_size or math.ceil(spec.batch_size / ranks),
        "precision": best if spec.precision == "auto" else spec.precision,
    }
    return spec.model_copy(update=decided)
