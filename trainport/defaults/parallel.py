"""Completes a job's `parallel`, and what depends on the devices that it is given."""

import math
from operator import attrgetter
from typing import Literal, TypeVar, cast

from trainport.kinds import STRATEGIES, Strategy, is_language
from trainport.refusal import Refusal
from trainport.script_spec import AnyResolved
from trainport.spec import (
    Accelerator,
    JobSpec,
    ParallelSpec,
    Precision,
    ResolvedParallel,
    ResolvedSpec,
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
    kind = STRATEGIES.get(parallel.strategy)
    is_spread = (kind and kind.many_devices) or parallel.nodes > 1
    devices = devices or ("all" if is_spread else 1)
    _check_nodes(parallel, devices)
    if kind and not kind.many_devices and devices != 1:
        detail = f"{parallel.strategy} runs on one device. Use ddp or dp for more."
        raise Refusal("parallel.strategy", detail)
    if job and kind and (reason := why_not(parallel.strategy, job)):
        raise Refusal("parallel.strategy", f"{parallel.strategy} {reason}. Use ddp.")
    return ResolvedParallel.model_validate(dict(parallel) | {"devices": devices})


def why_not(strategy: Strategy, job: JobSpec) -> str | None:
    """Why a strategy cannot run a job whose task is known."""
    kind = STRATEGIES[strategy]
    if kind.cuts_rows and is_language(job.task):
        return "gives each device some rows of a tensor, and text is packed into a single row"
    if kind.shards and job.optimizer.name == "muon":
        return "gives each device some rows of a matrix, and muon needs the whole of its gradient"
    refused = (wish for wish in kind.refuses if attrgetter(wish)(job))
    return next((f"cannot run with `{wish}`" for wish in refused), None)


def merged(old: ParallelSpec, new: ParallelSpec) -> ParallelSpec:
    changed, kept = new.model_dump(exclude_unset=True), old.model_dump()
    if not changed.keys().isdisjoint(["strategy", "devices", "device_ids", "nodes"]):
        kept = old.model_dump(exclude={"devices", "device_ids", "nodes", "min_devices"})
        if not STRATEGIES[strategy_on(old, devices=2)].many_devices or new.nodes > 1:
            del kept["strategy"]
    return ParallelSpec.model_validate(kept | changed)


def _check_nodes(parallel: ParallelSpec, devices: int | Literal["all"]) -> None:
    nodes, least = parallel.nodes, parallel.min_devices
    for name, is_set in (("nodes", nodes > 1), ("min_devices", least is not None)):
        if is_set and not STRATEGIES[strategy_on(parallel, devices=2)].rank_per_device:
            detail = f"Only ddp and fsdp can use {name}. Choose one of them, or remove {name}."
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
    ranks = STRATEGIES[strategy_on(spec.parallel, devices)].ranks(devices)
    best: Precision = "bf16" if has_bf16 else "fp16" if accelerator == "cuda" else "fp32"
    parallel = spec.parallel
    # A number stays as it was asked for, even while the job runs on fewer.
    if parallel.devices == "all":
        least = parallel.min_devices and min(parallel.min_devices, devices)
        parallel = parallel.model_copy(update={"devices": devices, "min_devices": least})
    decided: dict[str, object] = {"parallel": parallel}
    if isinstance(spec, ResolvedSpec):
        decided["micro_batch_size"] = spec.micro_batch_size or math.ceil(spec.batch_size / ranks)
        # The GPUs that have bf16 are those that have TF32.
        has_tf32 = has_bf16 and accelerator == "cuda"
        on_these = {"auto": best, "tf32": "tf32" if has_tf32 else "fp32"}
        decided["precision"] = on_these.get(spec.precision, spec.precision)
    return cast(Resolved, spec.model_copy(update=decided))
