"""Comparisons and sweeps, the two kinds of group of jobs: what is asked, and what is answered."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator

from trainport.kinds import Metric
from trainport.resources import JobStatus, Measure, Resource
from trainport.spec import Epochs, JobSpec, Name, ParallelSpec, Strict

MAX_VARIANTS = 12
MAX_COMPARED_EPOCHS = 10_000
MAX_PARAMETERS = 16
MAX_VALUES = 100
MAX_TRIALS = 256
DEFAULT_RANDOM_TRIALS = 16

Bound = Annotated[int, Field(ge=-(10**12), le=10**12)] | Annotated[float, Field(ge=-1e12, le=1e12)]
# Released clients read a sweep's `metric` as one of these, so the others are in `ranked_by`.
SweepMetric = Literal[
    "val_loss", "loss", "val_accuracy", "val_f1", "val_auc", "val_rmse", "val_mae"
]
TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS)]
MemberStatus = JobStatus | Literal["waiting", "halved"]


class ComparisonRequest(Strict):
    """One job to run under several `parallel` settings."""

    job: JobSpec
    """The job. It needs 2 to 10,000 epochs, as the first is warm-up and is not timed."""
    variants: Annotated[list[ParallelSpec], Field(min_length=2, max_length=MAX_VARIANTS)] | None = (
        None
    )
    """Each takes the place of the job's `parallel`, but for its `accelerator` and `workers`, which
    hold unless a variant gives its own. The others are measured against the first. By default one
    device, and then `dp` and `ddp` on all the devices of the worker; without `dp` if the job has
    `compile` or `deterministic`, or tunes a language model, which it cannot run."""


class Range(Strict):
    """Numbers to draw from at random. For a field of whole numbers, they are whole."""

    min: Bound
    """The lowest."""
    max: Bound
    """The highest."""
    log: bool = False
    """Make each order of magnitude equally likely, as suits a learning rate."""


def _kind_of_choice(value: Any) -> str | None:
    if isinstance(value, dict | Range):
        return "range"
    return "values" if isinstance(value, list) else None


Choice = Annotated[
    Annotated[list[JsonValue], Field(min_length=1, max_length=MAX_VALUES), Tag("values")]
    | Annotated[Range, Tag("range")],
    Discriminator(
        _kind_of_choice,
        custom_error_type="choice",
        custom_error_message='Give a list of values, or a range such as {"min": 1, "max": 9}',
    ),
]


class Halving(Strict):
    """Asynchronous successive halving. Trials pause at each rung, and only the best go on."""

    min_epochs: Epochs | None = None
    """The first rung: the epochs that every trial trains. By default the job's epochs over the
    square of `factor`, and at least 1. A job with `max_steps` must give it."""
    factor: Annotated[int, Field(ge=2, le=16)] = 3
    """One in this many trials goes on from a rung, to this many times its epochs."""


class SweepRequest(Strict):
    """A search for the values of a job's fields that give the best metric."""

    job: JobSpec
    """What all trials have in common. They share one seed, unless `seed` is swept."""
    parameters: Annotated[dict[Name, Choice], Field(min_length=1, max_length=MAX_PARAMETERS)]
    """For each field, by a dotted path such as `optimizer.lr`: a list of values, or a range."""
    metric: Metric | None = None
    """What makes a trial the best. Losses, errors and perplexity should be low, the others high.
    By default `val_loss`, `val_ndcg_at_10` for ranking, and `loss` without validation rows."""
    trials: TrialCount | None = None
    """The most trials. If all parameters are lists and this is enough, every combination is tried;
    otherwise they are drawn at random, by the job's seed. By default the whole grid, or 16 if a
    parameter is a range."""
    max_parallel: TrialCount = 4
    """The most trials that are queued or running at one time."""
    halving: Halving | None = None
    """Stop the poorer trials early. `true` takes the defaults."""

    @field_validator("halving", mode="wrap")
    @classmethod
    def _expand_switch(cls, value: Any, handler: Any) -> Any:
        return handler({} if value is True else None if value is False else value)


class Group(Resource):
    id: str
    """Its id, which its jobs show as `group_id`."""
    name: str | None
    """The name from its job's spec."""
    owner: str
    """Who submitted it; `local` on an open service."""
    status: JobStatus
    """`queued` until a job of it has started. `paused` when it can only go on once a job that was
    paused by hand is resumed or cancelled. `failed` if it ended with nothing to show."""
    status_reason: str | None
    """What it waits for, or why it failed."""
    job: dict[str, Any]
    """The job as it was given, with its seed filled in."""
    created_at: datetime
    """When it was submitted."""
    finished_at: datetime | None
    """When it ended."""


class Member(Resource):
    job_id: str | None
    """Its job; null once that has been deleted."""
    status: MemberStatus
    """That of its job, but `waiting` while the group keeps the job paused until its turn, and
    `halved` once a sweep has cancelled it for doing worse than others."""
    status_reason: str | None
    """What it waits for, why it ended early, or the message of its error."""


class Variant(Member):
    """One `parallel` setting and how it did. The figures are null until it has succeeded."""

    parallel: dict[str, Any]
    """Its setting. Once the workers are chosen, `workers` names them and `devices` is a number."""
    label: str
    """The setting in short, such as `ddp on 2 devices`."""
    samples_per_second: Measure = None
    """Training rows a second, over all epochs but the first."""
    speedup: Measure = None
    """Its speed over that of the first variant."""
    efficiency: Measure = None
    """The speed-up over the ratio of its devices to the first variant's. 1 is perfect scaling."""
    exchange_share: Measure = None
    """The share of the training time that went into exchanging gradients."""
    max_loss_gap: Measure = None
    """The largest difference between its training loss and the first variant's in any epoch."""


class Comparison(Group):
    """One job under several `parallel` settings."""

    results: list[Variant]
    """One for each variant, in order."""
    recommendation: str | None
    """What the figures come to, in one line; null until it has succeeded."""


class Trial(Member):
    """One job of a sweep."""

    number: int
    """Counted from 1."""
    parameters: dict[str, Any]
    """Its value of each swept field."""
    epochs: int
    """The epochs that it has trained."""
    value: Measure
    """The best that the sweep's metric was at any validation. Without validation rows it is the
    latest, since only the last weights are kept then."""
    best_epoch: int | None
    """The epoch that had that value."""


class SweepSummary(Group):
    """A sweep without its trials."""

    parameters: dict[str, Any]
    """The swept fields, each with its list or range."""
    search: Literal["grid", "random"]
    """How the trials were chosen."""
    metric: SweepMetric
    """`ranked_by`, or `val_loss` in place of a metric that release 0.1.0 did not have."""
    ranked_by: str = Field(default_factory=lambda fields: fields.get("metric"))
    """What the trials are ranked by."""
    goal: Literal["minimize", "maximize"]
    """Whether the best is the lowest or the highest."""
    max_parallel: int
    """The most trials that are queued or running at one time."""
    halving: Halving | None
    """Its settings for halving; null without."""
    rungs: list[int]
    """The epochs after which trials pause to be compared."""
    trial_count: int
    """The number of trials."""
    trials_ended: int
    """How many of them have ended."""
    epochs_trained: int
    """The epochs that all trials have trained so far."""
    epochs_in_full: int
    """The epochs that they would train if none were stopped."""
    best: Trial | None
    """The best of the trials that have succeeded; null until one has."""


class Sweep(SweepSummary):
    """A search over a job's fields."""

    trials: list[Trial]
    """All of them, in order, those still to come included."""
