"""Checks a comparison or a sweep as a whole, each of its jobs as if it were submitted alone."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlmodel import Session

from trainport.defaults.parallel import why_not
from trainport.groups import MAX_COMPARED_EPOCHS, ComparisonRequest, SweepRequest
from trainport.kinds import STRATEGIES, Metric, best_by
from trainport.refusal import Refusal
from trainport.resources import FieldError
from trainport.spec import MAX_SEED, EarlyStoppingSpec, JobSpec, ParallelSpec
from trainport_service.errors import Rejection
from trainport_service.groups import promotion, report, space
from trainport_service.jobs.inputs import Checked
from trainport_service.tables import JobRow
from trainport_service.tables.groups import ComparisonPlan, SweepPlan
from trainport_service.web.validation import dotted, invalid, validated

MAX_SPECS_BYTES = 16 * 2**20
_SETTING_SHOWN = 300

Admit = Callable[[Session, JobSpec], Checked]


@dataclass(frozen=True)
class Candidate:
    setting: dict[str, Any]
    submitted: JobSpec
    checked: Checked


@dataclass(frozen=True)
class Proposal:
    job: JobSpec
    plan: ComparisonPlan | SweepPlan
    members: list[Candidate]


def comparison(session: Session, request: ComparisonRequest, admit: Admit) -> Proposal:
    job = _seeded(session, request.job)
    if job.max_steps:
        raise Refusal(
            "job.max_steps",
            "A comparison times the epochs after the first, which these steps may not reach. Give "
            "`epochs` instead, and dataset.limit to keep them short.",
        )
    members: list[Candidate] = []
    usual = [ParallelSpec(strategy=name) for name, kind in STRATEGIES.items() if not kind.shards]
    asked = request.variants or usual
    for index, variant in enumerate(_on_common_ground(job.parallel, asked)):
        # Only the resolved job has a task, so the first variant's decides which others can run.
        if members and not request.variants and why_not(variant.strategy, members[0].checked.spec):
            continue
        submitted = job.model_copy(update={"parallel": variant})
        with _blaming({"parallel": f"variants.{index}"}):
            checked = admit(session, submitted)
        members.append(Candidate(checked.spec.parallel.model_dump(), submitted, checked))
    spec = members[0].checked.spec
    if not 2 <= spec.epochs <= MAX_COMPARED_EPOCHS:
        detail = f"Give 2 to {MAX_COMPARED_EPOCHS:,}: the first epoch is warm-up, and is not timed."
        raise Refusal("job.epochs", detail)
    variants = [member.checked.spec.parallel for member in members]
    dp_differs = report.may_differ_under_dp(spec.model)
    plan = ComparisonPlan(variants, spec.micro_batch_size, spec.precision, dp_differs)
    return Proposal(job, plan, members)


def sweep(session: Session, request: SweepRequest, admit: Admit) -> Proposal:
    job = _seeded(session, request.job)
    assert job.seed is not None
    search, settings = space.settings(request.parameters, request.trials, job.seed)
    common = job.model_dump(mode="json", exclude_unset=True)
    swept = {path: dotted(["parameters", path]) for path in request.parameters}
    # So that whether a sweep is refused does not depend on what happens to be drawn.
    for extreme in space.extremes(request.parameters):
        setting = settings[0] | extreme
        body = space.applied(common, setting)
        with _blaming(swept, setting):
            validated(JobSpec, body)
    members, size = [], 0
    for setting in settings:
        body = space.applied(common, setting)
        with _blaming(swept, setting):
            submitted = validated(JobSpec, body)
            members.append(Candidate(setting, submitted, admit(session, submitted)))
        size += len(members[-1].checked.spec.model_dump_json())
        if size > MAX_SPECS_BYTES:
            raise Refusal(
                "trials",
                f"The trials' specs come to more than {MAX_SPECS_BYTES // 2**20} MiB together. "
                "Ask for fewer trials, or send code as a bundle.",
            )
    is_validated = all(member.checked.spec.dataset.validation for member in members)
    metric = request.metric or (best_by(members[0].checked.spec.task) if is_validated else "loss")
    _check_metric(session, metric, members, admit)
    rungs = _rungs(request, members)
    halving = request.halving and request.halving.model_copy(update={"min_epochs": rungs[0]})
    parameters = request.model_dump(mode="json")["parameters"]
    plan = SweepPlan(parameters, search, metric, request.max_parallel, halving, rungs)
    return Proposal(job, plan, members)


def _seeded(session: Session, job: JobSpec) -> JobSpec:
    """One seed gives all the jobs the same first weights and the same validation rows."""
    if job.seed is not None:
        return job
    parent = session.get(JobRow, job.init_from) if job.init_from else None
    seed = parent.spec["seed"] if parent else secrets.randbelow(MAX_SEED + 1)
    return job.model_copy(update={"seed": seed})


def _on_common_ground(base: ParallelSpec, variants: list[ParallelSpec]) -> list[ParallelSpec]:
    """All variants run on one worker, so what one asks of its kind holds for all."""
    asked = (variant.accelerator for variant in variants if variant.accelerator != "auto")
    kind = next(asked, base.accelerator)
    names: set[str] | None = None
    placed = []
    for index, variant in enumerate(variants):
        workers = variant.workers or base.workers
        if workers:
            names = set(workers) if names is None else names.intersection(workers)
        if variant.accelerator not in ("auto", kind) or names == set():
            field = "workers" if names == set() else "accelerator"
            detail = "All variants run on the same worker, and an earlier one asks for another."
            raise Refusal(f"variants.{index}.{field}", f"{detail} Give them the same `{field}`.")
        if variant.min_devices:
            detail = "A variant is timed on exactly its devices. Remove this."
            raise Refusal(f"variants.{index}.min_devices", detail)
        placed.append(variant.model_copy(update={"accelerator": kind, "workers": workers}))
    return placed


def _check_metric(session: Session, metric: Metric, members: list[Candidate], admit: Admit) -> None:
    """A job measures a metric if it could stop early by it."""
    by_data = {
        member.checked.spec.model_dump_json(include={"dataset", "task"}): member.submitted
        for member in members
    }
    for spec in by_data.values():
        watching = spec.model_copy(update={"early_stopping": EarlyStoppingSpec(metric=metric)})
        with _blaming({"early_stopping.metric": "metric"}):
            admit(session, watching)


def _rungs(request: SweepRequest, members: list[Candidate]) -> list[int]:
    if request.halving is None:
        return []
    if not request.halving.min_epochs and any(each.checked.spec.max_steps for each in members):
        raise Refusal(
            "halving.min_epochs",
            "Rungs are counted in epochs, and how many `max_steps` take is known only once the "
            "data is read. Give the first rung here, or `epochs` in place of `max_steps`.",
        )
    epochs = max(member.checked.spec.epochs for member in members)
    if rungs := promotion.rungs_of(request.halving, epochs):
        return rungs
    detail = f"All trials end by epoch {epochs}, so none could be stopped early."
    raise Refusal("halving", f"{detail} Raise job.epochs above halving.min_epochs.")


@contextmanager
def _blaming(renamed: dict[str, str], setting: space.Setting | None = None) -> Iterator[None]:
    """Name the field of the request that is behind a refused field of one job."""

    def restated(field: str, message: str) -> FieldError:
        causes = [path for path in renamed if f"{field}.".startswith(f"{path}.")]
        path = max(causes, key=len, default=None)
        if setting:
            shown = ", ".join(f"{name} = {json.dumps(value)}" for name, value in setting.items())
            message = f"With {shown[:_SETTING_SHOWN]}: {message}"
        name = renamed[path] + field.removeprefix(path) if path else f"job.{field}"
        return FieldError(field=name, message=message)

    try:
        yield
    except Refusal as refusal:
        raise invalid([restated(refusal.field, refusal.message)]) from None
    except Rejection as rejection:
        if rejection.code != "invalid_request":
            raise
        raise invalid([restated(e.field, e.message) for e in rejection.errors]) from None
