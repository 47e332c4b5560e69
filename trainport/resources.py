"""What the service answers with. Unknown fields are ignored, so old clients read new replies."""

import math
import re
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict

from trainport.kinds import Strategy
from trainport.language import Preview
from trainport.spec import Accelerator

JobStatus = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
ENDED: frozenset[JobStatus] = frozenset({"succeeded", "failed", "cancelled"})
AT_REST: frozenset[JobStatus] = ENDED | {"paused"}


def _none_unless_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


Measure = Annotated[float | None, AfterValidator(_none_unless_finite)]
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;:]*m")
PlainText = Annotated[str, AfterValidator(lambda text: _COLOUR_CODE.sub("", text))]
"""For words that may quote a library, which may have coloured them."""
Item = TypeVar("Item")


class Resource(BaseModel):
    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )


class Page(Resource, Generic[Item]):
    """One page of a list."""

    data: list[Item]
    """The items."""
    has_more: bool = False
    """Whether more follow. Pass the last item's id as `after` to get them."""


class FieldError(Resource):
    """One thing that is wrong with a request."""

    field: str
    """Where, such as `optimizer.lr`."""
    message: str
    """What is wrong and how to fix it."""


class Problem(Resource):
    """An error, as RFC 9457 defines it."""

    type: str = "about:blank"
    """Always `about:blank`; `code` tells errors apart."""
    title: str
    """The name of the HTTP status."""
    status: int
    """The HTTP status."""
    code: str
    """A stable name for programs, such as `invalid_request` or `not_found`."""
    detail: str
    """What went wrong and what to do about it."""
    errors: list[FieldError] = []
    """The fields at fault."""


class EpochLoss(Resource):
    """An epoch's losses. A loss that is not finite is null."""

    epoch: int
    """Counted from 1."""
    loss: Measure
    """The mean training loss over all of the epoch's rows, on all ranks."""
    val_loss: Measure = None
    """The mean loss over the validation rows; null without any."""


class Epoch(EpochLoss):
    """Everything that was measured in one epoch. What a script does not tell is null."""

    metrics: dict[str, Measure] = {}
    """Those of the job's task, such as `val_accuracy` and `val_f1` (macro), or `val_rmse` and
    `val_mae` in the target's own units. A script has its own."""
    samples: int | None
    """The rows trained on."""
    val_samples: int | None
    """The rows validated on."""
    lr: Measure
    """The learning rate of the epoch's last step."""
    seconds: float
    """The time that training and validation took."""
    samples_per_second: Measure
    """Training rows a second, validation time left out."""
    exchange_share: Measure = None
    """The share of the training time in which ranks waited for each other's gradients, from
    sampled steps. 0 with one process; null where it was not measured, as for `dp` on GPUs."""
    tokens: int | None = None
    """For a language model, the tokens of the rows trained on."""
    scored_tokens: int | None = None
    """Those of them that the loss counts."""
    tokens_per_second: Measure = None
    """`tokens` a second, validation time left out."""

    def value_of(self, metric: str) -> float | None:
        """`loss`, `val_loss` or one of `metrics`; None if the epoch lacks it."""
        return ({"loss": self.loss, "val_loss": self.val_loss} | self.metrics).get(metric)


class StepPoint(Resource):
    """A point of a job's curve. What is not finite, or what a script did not tell, is null."""

    step: int
    """The optimizer steps taken. A script's are as it counts them, and may begin at 0."""
    epoch: int
    """The epoch that the step is part of; 0 if a script names none."""
    loss: Measure
    """The mean training loss since the point before."""
    lr: Measure
    """The step's learning rate."""
    grad_norm: Measure = None
    """The L2 norm of the step's gradient, before any clipping."""
    val_loss: Measure = None
    """If the job validated after this step."""
    metrics: dict[str, Measure] = {}
    """What that validation measured. A script has its own, at any step."""


class Progress(Resource):
    """How far a job has come."""

    epoch: int
    """The epoch of the latest step; 0 before the first."""
    epochs: int
    """The epochs in the whole job; 0 until a script has told, or a job with `max_steps` has read
    its data."""
    step: int
    """The optimizer steps taken since the job began."""
    steps: int | None = None
    """The steps in the whole job; null until the data has been read."""
    eta_seconds: float | None = None
    """The time left, going by the pace so far."""
    loss: Measure = None
    """The mean training loss since the curve's latest point, or else that point's."""
    tokens_per_second: Measure = None
    """For a language model, the pace in this epoch."""


class JobWarning(Resource):
    """Something that did not stop the job, but that its owner should know."""

    code: str
    """A stable name for programs, such as `out_of_memory` or `checkpoint_damaged`."""
    message: PlainText
    """What happened and what to do about it."""


class JobError(Resource):
    """Why a job or an attempt failed."""

    code: str
    """`diverged`, `out_of_memory`, `invalid_model`, `user_code`, `dataset_unavailable`,
    `invalid_data`, `worker_lost`, `unreachable`, `crashed`, `stalled`, `timeout`, `disk_full`,
    `device_unusable`, `requirements` or `training_error`. More may be added."""
    message: PlainText
    """What happened and what to do about it."""
    rank: int | None = None
    """The rank that failed first."""
    traceback: PlainText | None = None
    """That rank's Python traceback."""


class PlacedWorker(Resource):
    """One worker's part in an attempt."""

    id: str
    """The worker's id."""
    name: str
    """The worker's name."""
    devices: list[str]
    """The devices used, such as `cuda:0` or `cpu:1`."""


class Placement(Resource):
    """Where and how an attempt runs."""

    strategy: Literal["single", "dp", "ddp"]
    """The strategy, with `auto` decided. `fsdp` shows as `ddp` with `sharded`."""
    sharded: bool = False
    """Each rank holds only its part of the weights, the gradients and the optimizer's state."""
    backend: Literal["nccl", "gloo"] | None
    """What the ranks of `ddp` and `fsdp` talk through; null for the other strategies."""
    world_size: int
    """The number of devices."""
    workers: list[PlacedWorker]
    """The workers and their devices, in the order of the ranks."""

    @property
    def strategy_in_spec(self) -> Strategy:
        """As `parallel.strategy` would name it."""
        return "fsdp" if self.sharded else self.strategy


class Attempt(Resource):
    """One stretch of a job on its devices."""

    number: int
    """Counted from 1."""
    placement: Placement
    """Where it ran."""
    started_at: datetime
    """When it was given its devices."""
    finished_at: datetime | None
    """When it gave them back."""
    end_reason: str | None
    """`succeeded`, `failed`, `cancelled`, `paused`, `preempted`, `worker_stopped`, `worker_lost`,
    `crashed`, `out_of_memory`, `out_of_disk`, `machine_fault` or `declined`; null while it runs.
    More may be added."""
    error: JobError | None
    """The error that ended it."""


class Checkpoint(Resource):
    """A stored state from which the job can go on."""

    epoch: int
    """The epochs that were complete."""
    step: int
    """The optimizer steps that had been taken; for a script, the checkpoint's number."""
    size_bytes: int
    """The size of all its parts."""


class Check(Resource):
    """What one small batch, forward and backward, showed of a job's own code."""

    parameters: int
    """The model's parameters, tied ones counted once."""
    trainable_parameters: int
    """Those that training changes."""
    input_shapes: list[list[int]]
    """Of each tensor that the model was given."""
    output_shapes: list[list[int]]
    """Of each tensor that it returned."""


class Job(Resource):
    """A training job and how it stands."""

    id: str
    """The job's id."""
    name: str | None
    """The name from its spec."""
    owner: str
    """Who submitted it; `local` on an open service."""
    group_id: str | None = None
    """The comparison or sweep that it is part of."""
    status: JobStatus
    """Where the job is in its life."""
    status_reason: str | None
    """What a queued job waits for, that a running job is stopping, or why a job ended early."""
    queue_position: int | None = None
    """A queued job's place among its owner's queued jobs, by priority and then age, from 1. The
    owners take turns by fair share. Null when it is not queued."""
    attempt: int
    """The number of the latest attempt; 0 before the first."""
    attempts: list[Attempt]
    """The latest 20 attempts, oldest first."""
    spec: dict[str, Any]
    """The `JobSpec` with every default filled in. Posting it again repeats the run."""
    placement: Placement | None
    """Where the latest attempt ran. It stays after the end."""
    progress: Progress
    """How far the job has come."""
    losses: list[EpochLoss]
    """The latest 100 epochs, in order."""
    best: Epoch | None
    """The first epoch with the lowest validation loss, or for `ranking` the highest
    `val_ndcg_at_10`; null without validation."""
    best_step: StepPoint | None = None
    """The point of the curve that is best in the same way, which may lie inside an epoch. The
    stored weights are from there. Null if `best` is better, or without validation."""
    checkpoint: Checkpoint | None
    """The newest checkpoint."""
    check: Check | None = None
    """What the check of the job's own code found; null until then."""
    warnings: list[JobWarning]
    """The latest 100 distinct warnings."""
    error: JobError | None
    """Why the job failed."""
    created_at: datetime
    """When it was submitted."""
    started_at: datetime | None
    """When its first attempt began."""
    finished_at: datetime | None
    """When it ended."""


class Memory(Resource):
    """An estimate, in bytes, for the device that holds most."""

    bytes_per_device: int
    """The peak. It is less than the sum of the parts where gradients take the place of
    activations."""
    weights: int
    """The parameters, trained or frozen, and the buffers."""
    gradients: int
    """The gradients, and what they are summed in."""
    optimizer: int
    """The optimizer's state."""
    activations: int | None
    """Of the largest micro-batch. Null, and left out of the peak, for a model whose forward pass
    depends on the values that it computes."""
    fits: bool | None
    """Whether it fits the best devices that it could get; null if no worker has such devices."""
    advice: list[str]
    """If it does not fit: changes, each of which would make it."""
    device_bytes: int | None
    """What the smallest of those devices has. For CPU slots, their share of the machine's."""
    devices: int
    """How many there are."""
    strategy: Strategy
    """This and the next two are what the estimate is for. Where the spec leaves them open, they
    are chosen so that it fits."""
    micro_batch_size: int
    """The most rows in one forward pass."""
    activation_checkpointing: bool
    """Whether activations are computed again in the backward pass."""


class DryRun(Resource):
    """What a job would be, had it been submitted."""

    spec: dict[str, Any]
    """The `JobSpec` with every default filled in."""
    warnings: list[JobWarning]
    """What the job would warn of from the start."""
    check: Check | None = None
    """Null for a job without code of its own, or if a warning says that it was not checked."""
    preview: Preview | None = None
    """For a language model: which tokens are scored. Null if a warning says it was not checked."""
    memory: Memory | None = None
    """Null for a script, if no worker is online that could run the job, or with a warning."""
    status_reason: str | None = None
    """Why no worker could start the job now, even if all were idle; null if one could."""


class Artifact(Resource):
    """A file that a job produced."""

    name: str
    """Its name, such as `model.safetensors`."""
    size_bytes: int
    """Its size."""
    sha256: str
    """The SHA-256 of its content, in hexadecimal."""
    created_at: datetime
    """When it was stored."""


class Device(Resource):
    """A GPU, or a share of a worker's CPU cores."""

    id: str
    """Such as `cuda:0` or `cpu:1`. The number is its index for `parallel.device_ids`."""
    name: str
    """The model of the GPU or CPU."""
    memory_bytes: int | None
    """A GPU's memory."""
    memory_used_bytes: int | None = None
    """What any process has allocated on a GPU, as of the worker's last call."""
    utilization_percent: int | None = None
    """How busy a GPU was then. Both are null for a CPU slot, or if the worker is offline."""
    job_id: str | None
    """The job that holds it."""
    endpoint: str | None = None
    """The endpoint that holds it."""


class WorkerProblem(Resource):
    """Why a worker, or one of its devices, takes no work now."""

    code: str
    """`disk_full`, `disk_unusable` or `device_unusable`, after which it returns by itself; or
    `other_release`, until it has the service's release. More may be added."""
    message: PlainText
    """What is wrong and what to do about it."""
    device: str | None = None
    """The device that is withdrawn, such as `cuda:0`; null if the whole worker is."""


class Worker(Resource):
    """A machine that trains."""

    id: str
    """The worker's id."""
    name: str
    """Its name, unique in the cluster."""
    status: Literal["online", "draining", "offline"]
    """A draining worker takes no new jobs. An offline one has left, or its lease has run out."""
    drained: bool = False
    """Whether an admin has drained it. That lasts through restarts, until it is undrained."""
    accelerator: Accelerator
    """The kind of its devices."""
    devices: list[Device]
    """Its devices and who holds them."""
    free_devices: int
    """How many devices a job could have now."""
    problems: list[WorkerProblem] = []
    """The faults of its machine. They leave its `status` as it is."""
    version: str
    """The version of Trainport that it runs."""
    torch_version: str
    """The version of torch that it runs."""
    last_seen_at: datetime
    """When it last called."""


class ModelInfo(Resource):
    """A model that can be trained."""

    name: str
    """The value for `model.name`."""
    description: str
    """What it is."""
    inputs: list[str]
    """The kinds of data that it takes."""
    options: dict[str, Any]
    """The other fields that it takes under `model`, with their defaults."""
    defaults: dict[str, Any]
    """The `epochs`, `batch_size` and `optimizer` of a job that gives none."""
    min_image_size: int | None = None
    """The smallest `dataset.image_size` that it takes."""
    max_image_size: int | None = None
    """The largest, for a model with a fixed size."""


class Health(Resource):
    """The service is up, its database answers and its disk has room."""

    status: Literal["ok"] = "ok"
    """Always `ok`."""
    version: str
    """The version of Trainport."""
