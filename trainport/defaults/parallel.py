"""Completes a job's `parallel`, and what depends on the devices that it is given."""

import math
from typing import Literal, TypeVar, cast

from trainport.refusal import Refusal
from trainport.script_spec import AnyResolved
from trainport.spec import (
    Accelerator,
    JobSpec,
    ParallelSpec,
    Precision,
    ResolvedParallel,
    ResolvedSpec,
    Strategy,
)

Resolved = TypeVar("Resolved", bound=AnyResolved)


def resolve_parallel(parallel: ParallelSpec, job: JobSpec | None = None) -> ResolvedParallel:
    devices = parallel.devices
    if ids := parallel.device_ids:
        if len(set(ids)) < len(ids):
            raise Refusal("parallel.device_ids", "A device is named twice. Name each once.")
        if devices not in (None, len(ids)):
            raise Refusal(
                "parallel.devices", f"device_ids names {len(ids)} devices. Remove `devices`."
            )
        devices = len(ids)
    is_spread = parallel.strategy in ("dp", "ddp") or parallel.nodes > 1
    devices = devices or ("all" if is_spread else 1)
    _check_nodes(parallel, devices)
    if parallel.strategy == "single" and devices != 1:
        raise Refusal("parallel.strategy", "single runs on one device. Use ddp or dp for more.")
    if parallel.strategy == "dp" and job and (job.compile or job.deterministic):
        wish = "compile" if job.compile else "deterministic"
        raise Refusal("parallel.strategy", f"dp cannot run with `{wish}`. Use ddp.")
    return ResolvedParallel.model_validate(dict(parallel) | {"devices": devices})


def merged(old: ParallelSpec, new: ParallelSpec) -> ParallelSpec:
    changed, kept = new.model_dump(exclude_unset=True), old.model_dump()
    if not changed.keys().isdisjoint(["strategy", "devices", "device_ids", "nodes"]):
        kept = old.model_dump(exclude={"devices", "device_ids", "nodes", "min_devices"})
        if old.strategy == "single" or new.nodes > 1:
            del kept["strategy"]
    return ParallelSpec.model_validate(kept | changed)


def _check_nodes(parallel: ParallelSpec, devices: int | Literal["all"]) -> None:
    nodes, least = parallel.nodes, parallel.min_devices
    for name, is_set in (("nodes", nodes > 1), ("min_devices", least is not None)):
        if is_set and parallel.strategy in ("single", "dp"):
            detail = f"Only ddp can use {name}. Set the strategy to ddp, or remove {name}."
            raise Refusal(f"parallel.{name}", detail)
        if is_set and parallel.device_ids:
            detail = f"device_ids names exact devices of one worker. Remove it, or {name}."
            raise Refusal(f"parallel.{name}", detail)
    if parallel.workers and (named := len(set(parallel.workers))) < nodes:
        detail = f"The job needs {nodes} workers, and this names {named}. Name more, or none."
        raise Refusal("parallel.workers", detail)
    if devices != "all" and devices < nodes:
        detail = f"This is the total, and each of the {nodes} nodes needs one. Give at least that."
        raise Refusal("parallel.devices", detail)
    if devices != "all" and least and least > devices:
        detail = f"It is more than parallel.devices, {devices}. Lower it, or raise that."
        raise Refusal("parallel.min_devices", detail)


def strategy_on(parallel: ParallelSpec, devices: int) -> Strategy:
    if parallel.strategy == "auto":
        return "single" if devices == 1 else "ddp"
    return parallel.strategy


def place(spec: Resolved, *, devices: int, accelerator: Accelerator, has_bf16: bool) -> Resolved:
    """Fill in what depends on the hardware. What an earlier placement decided stays."""
    ranks = devices if strategy_on(spec.parallel, devices) == "ddp" else 1
    best: Precision = "bf16" if has_bf16 else "fp16" if accelerator == "cuda" else "fp32"
    parallel = spec.parallel
    # A number stays as it was asked for, even while the job runs on fewer.
    if parallel.devices == "all":
        least = parallel.min_devices and min(parallel.min_devices, devices)
        parallel = parallel.model_copy(update={"devices": devices, "min_devices": least})
    decided: dict[str, object] = {"parallel": parallel}
    if isinstance(spec, ResolvedSpec):
        decided["micro_batch_size"] = spec.micro_batch_size or math.ceil(spec.batch_size / ranks)
        decided["precision"] = best if spec.precision == "auto" else spec.precision
    return cast(Resolved, spec.model_copy(update=decided))
