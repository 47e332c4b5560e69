"""What a worker and the service say to each other.

    POST /v1/workers/sync                                  SyncRequest -> SyncReply
    POST /v1/workers/assignments/{id}/reports              ReportBatch -> 204
    PUT  /v1/workers/assignments/{id}/checkpoint           the file, ?CheckpointPart&sha256 -> 204
    PUT  /v1/workers/assignments/{id}/artifacts            a `result_pack`, ?sha256 -> 204
    PUT  /v1/workers/assignments/{id}/artifacts/{name}     the file, ?sha256 -> 204
    POST /v1/workers/assignments/{id}/artifacts/{name}     ?sha256 of a stored artifact -> 204
    PUT  /v1/workers/calls/{id}/result                     the file, ?sha256 -> 204
    POST /v1/workers/calls/{id}/failure                    JobError -> 204
    GET  the `url` of a StoredFile                         the file

Every call is safe to repeat. A write to an assignment or worker call that has ended gets 409, save
a repeat of reports that were already taken. A file that does not match its `sha256` gets 400, and
one that the service has no room for gets 507. A large file goes in pieces: see
`trainport.transfers`. Predictions have a protocol of their own, `trainport.link`.

A job on several workers has an assignment for each, and these nodes learn of each other through
`sync`: every call carries the caller's own `NodeState` and is answered once another's has changed.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trainport.kinds import STRATEGIES, Strategy
from trainport.manifest import Manifest
from trainport.resources import (
    Check,
    Epoch,
    JobError,
    JobWarning,
    Progress,
    Resource,
    StepPoint,
    WorkerProblem,
)
from trainport.script_spec import AnyResolved
from trainport.spec import MAX_DEVICES, Accelerator, Name

PROTOCOL_VERSION = 3
MAX_REPORTS_PER_BATCH = 500
MAX_REPORT_BATCH_BYTES = 4 * 2**20
MAX_LOG_BYTES_PER_RANK = 10 * 2**20
MAX_NODES = 64
MAX_SCRIPT_FILES = 10_000
"""In each of a script's folders."""
MAX_CALLS_PER_WORKER = 2
MAX_CALL_SECONDS = 600
MAX_MERGE_SECONDS = 2 * 3600
"""It fetches, merges and sends a whole model: 32 GB for 8B parameters."""

Count = Annotated[int, Field(ge=0, lt=2**63)]
Ids = Annotated[list[Name], Field(max_length=4 * MAX_DEVICES)]


def is_artifact_name(name: str) -> bool:
    """A relative path that stays inside the folder that it is saved to."""
    is_plain = len(name) <= 200 and name.isprintable() and "\\" not in name
    return is_plain and {"", ".", ".."}.isdisjoint(name.split("/"))


def _as_artifact_name(name: str) -> str:
    if not is_artifact_name(name):
        raise ValueError("Give a relative path of up to 200 printable characters")
    return name


ArtifactName = Annotated[str, AfterValidator(_as_artifact_name)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class DeviceOffer(Resource):
    """A device that a worker offers."""

    name: Name
    """The model of the GPU or CPU."""
    memory_bytes: Count | None = None
    """A GPU's memory."""
    is_slice: bool = False
    """It is a MIG slice, which cannot share a job with another device."""


class WorkerOffer(Resource):
    """Who a worker is, what it has, and what is wrong with it."""

    name: Name
    """Unique among the workers that are online."""
    instance: Name
    """Kept in the worker's data folder, under a lock. So a later `boot` of the same instance
    proves that the earlier one is dead, and its attempts need not wait for the lease. Any other
    claim on the name of a worker that is online gets 409."""
    boot: Count
    """When this run of the worker began, in nanoseconds since 1970."""
    accelerator: Accelerator
    """The kind of all its devices."""
    devices: Annotated[list[DeviceOffer], Field(min_length=1, max_length=MAX_DEVICES)]
    """Its devices, in the order that `Assignment.devices` refers to."""
    has_bf16: bool
    """Whether all of them compute in bfloat16 without emulation."""
    memory_bytes: Count | None = None
    """The machine's own memory, which CPU slots share. A worker without it makes no estimates."""
    version: Name
    """The version of Trainport."""
    torch_version: Name
    """The version of torch."""
    extras: Annotated[list[Name], Field(max_length=20)] = []
    """The optional parts that are installed: `huggingface`, `llm`, `onnx`, `timm`."""
    allows_code: bool = False
    """Whether it runs users' code."""
    problems: Annotated[list[WorkerProblem], Field(max_length=MAX_DEVICES + 1)] = []
    """Why it takes no work now, or some of its devices take none."""

    def problem_of(self, device: int | None) -> WorkerProblem | None:
        """What keeps work from this device, or with None from the worker as a whole."""
        names = None, f"{self.accelerator}:{device}"
        return next((problem for problem in self.problems if problem.device in names), None)


class DeviceUsage(Resource):
    """What the driver says of a GPU, whoever is using it. Null is what it does not report."""

    utilization_percent: Annotated[int, Field(ge=0, le=100)] | None = None
    """The share of its last sample period in which a kernel ran."""
    memory_used_bytes: Count | None = None
    """The memory that is allocated."""


Phase = Literal["fetching", "fetched", "arrived", "done", "stalled", "gone"]


class NodeState(Resource):
    """How one worker's part in an attempt stands, as the others need to know it."""

    serial: Count = 0
    """Rises with each change, so that a late call cannot undo a newer one."""
    phase: Phase = "fetching"
    """`fetched`: it has a checkpoint. `arrived`: its ranks are ready to connect, or have done so.
    `done`: they have finished without a fault. `stalled`: all should dump their stacks and end.
    `gone`: it has ended early, and so must the others."""
    checkpoint_step: Count | None = None
    """From `fetched` on, the step of its checkpoint; null for none. A node that has a later one
    than another fetches again, and none starts its ranks until all have the same."""
    host: Name | None = None
    """From `fetched` on, the address at which the others reach it."""
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """Node 0, from `arrived` on: where the ranks meet."""
    busy: bool = True
    """It is loading or compiling, so the others' waiting is no stall."""
    stopping: bool = False
    """It has been told to stop, or its worker is leaving."""


NodeStates = Annotated[list[NodeState], Field(max_length=MAX_NODES)]


class SyncRequest(Resource):
    """What a worker is running. The call also registers the worker and renews its lease.

    The service holds the call until its reply would not be empty, for at most `wait_seconds` and
    at most a third of the lease.
    """

    protocol: Count = PROTOCOL_VERSION
    """A version that the service does not speak gets 409."""
    worker: WorkerOffer
    """Who is calling."""
    running: Ids = []
    """The assignments that the worker has begun and whose exit the service has yet to take."""
    stopping: Ids = []
    """The assignments and calls that are stopping or being killed, and need no second order."""
    calls: Ids = []
    """The worker calls that it has begun and whose end the service has yet to take."""
    sees: Annotated[dict[str, bool], Field(max_length=1000)] = {}
    """For each path of the last reply's `look_for`, whether it is under the worker's data root."""
    nodes: Annotated[dict[Name, NodeStates], Field(max_length=MAX_DEVICES)] = {}
    """For each assignment that is one of several, all the nodes: the caller's own state, and the
    others' as it last heard them."""
    usage: Annotated[list[DeviceUsage], Field(max_length=MAX_DEVICES)] = []
    """For each of its GPUs. Empty for CPU slots."""
    leaving: bool = False
    """The worker is shutting down. It gets nothing new, what it has not begun goes back to the
    queue, and once nothing is `running` it is offline."""
    wait_seconds: Annotated[float, Field(ge=0, le=60)] = 0
    """The longest that the call may be held."""


class StoredFile(Resource):
    """A file that the service holds."""

    url: str
    """The path to GET it from."""
    sha256: str
    """What it must hash to."""
    size_bytes: int
    """Its size."""


class CheckpointPart(Resource):
    """Which part of which of an attempt's checkpoints a file is."""

    epoch: Count
    """The complete epochs."""
    step: Count
    """The optimizer steps that had been taken."""
    repeat: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Tells an attempt's checkpoints of one step apart. A later one has a higher number."""
    part: Annotated[int, Field(ge=0, lt=MAX_DEVICES)] = 0
    """The rank that wrote it."""
    parts: Annotated[int, Field(ge=1, le=MAX_DEVICES)] = 1
    """How many the checkpoint has. It counts once all are stored."""


class StoredCheckpoint(Resource):
    """A checkpoint that the service holds."""

    step: int
    """The optimizer steps that had been taken."""
    parts: list[StoredFile]
    """In order."""


class StoredDataset(Resource):
    """An upload in its stored form."""

    manifest: Manifest
    """What it holds."""
    files: dict[str, StoredFile]
    """The files that the manifest names."""
    path: str | None = None
    """For a folder that is read in place, where it lies under the data root."""


class NamedFile(Resource):
    """A file that is fetched by its hash: see `trainport.script_files`."""

    name: str
    """Its path."""
    sha256: Sha256
    """What it must hash to."""
    size_bytes: Count
    """Its size."""


class ProjectFile(NamedFile):
    """A file that a script has made or changed in its project folder."""

    name: ArtifactName
    """Its path from the project's root."""
    modified_ns: Count = 0
    """Its time, by which some scripts tell their newest checkpoint."""
    is_executable: bool = False
    """Whether it may be run."""
    is_kept: bool = True
    """Whether it is an artifact too."""


class ScriptFiles(Resource):
    """What is put into a script's project folder. The uploads are among the `bundles`."""

    project: list[ProjectFile]
    """What earlier attempts wrote there."""
    inherited: list[NamedFile]
    """The artifacts that `script.inputs` names, each as `JOB/NAME`."""
    upload_names: dict[str, str]
    """The names of the uploads, by their ids."""
    datasets: dict[str, StoredDataset]
    """The datasets that `script.inputs` names, by their ids."""


class JobInputs(Resource):
    """A job's spec, and the files that it names."""

    spec: AnyResolved
    """The job's spec. In an assignment, `micro_batch_size` and `precision` are decided."""
    dataset: StoredDataset | None = None
    """The upload of `dataset.id`."""
    validation: StoredDataset | None = None
    """The upload of `dataset.validation`."""
    weights: StoredFile | None = None
    """The `model.safetensors` of `init_from` as it was at submit, or else the file of
    `model.weights`."""
    parent_metadata: StoredFile | None = None
    """The `model.json` of `init_from` as it was at submit."""
    bundles: dict[str, StoredFile] = {}
    """The archives that the spec names as a `bundle`, by their ids."""


class Node(Resource):
    """One of an attempt's workers."""

    name: str
    """The worker's name."""
    devices: int
    """How many devices it gives."""


class Assignment(JobInputs):
    """One worker's part in one attempt."""

    id: str
    """Names the assignment in every write, and so the attempt."""
    job_id: str
    """The job."""
    attempt: int
    """The attempt's number."""
    strategy: Strategy
    """The strategy, with `auto` decided."""
    devices: list[int]
    """Indices into the worker's devices."""
    nodes: list[Node]
    """All the attempt's workers. The ranks are numbered through them in this order."""
    node: int = 0
    """Which of them this one is. Node 0 has rank 0, and alone judges stalls and the timeout."""
    checkpoints: list[StoredCheckpoint] = []
    """Newest first. The worker resumes from the first that is whole."""
    seconds_left: float | None = None
    """What remains of the job's `timeout_seconds`."""
    env: dict[str, str] = Field(default={}, repr=False)
    """A script's `env`, whose values the spec hides."""
    script_files: ScriptFiles | None = None
    """For a script."""
    stop_after_epoch: int | None = None
    """Exit as `stopped`, with a checkpoint, once this epoch has ended."""

    @property
    def all_devices(self) -> int:
        return sum(node.devices for node in self.nodes)

    @property
    def ranks(self) -> range:
        """The global ranks of this worker's processes."""
        first = sum(node.devices for node in self.nodes[: self.node])
        return range(first, first + STRATEGIES[self.strategy].ranks(len(self.devices)))


class WorkerCall(Resource):
    """A short task that needs torch but no device.

    The result of `export` is an ONNX file, and that of `merge` a tar for `from_pretrained`.
    """

    id: str
    """Names the worker call in its writes."""
    kind: Literal["export", "merge", "check", "estimate", "evaluate"]
    """What to do."""
    metadata: StoredFile | None = None
    """The job's `model.json`."""
    weights: StoredFile | None = None
    """The job's `model.safetensors`. `evaluate`: those that a language model's job began with."""
    bundles: dict[str, StoredFile] = {}
    """The archive of a custom model's code, by its id."""
    job: JobInputs | None = None
    """`check`, `estimate`: the job. The result is a `DryRun` or a `MemoryProfile` in JSON.
    `evaluate`: one with the rows as its dataset and the model as its `init_from`; a `Report`."""


class SyncReply(Resource):
    """What a worker should start and stop."""

    run: list[Assignment] = []
    """The worker's assignments that are not among `running`."""
    stop: list[str] = []
    """To be stopped with a checkpoint. Never one of `stopping`."""
    kill: list[str] = []
    """No longer this worker's: to be ended at once, with nothing reported. Never one of
    `stopping`, whose next write is refused instead. Calls that nobody awaits are among them."""
    nodes: dict[str, list[NodeState]] = {}
    """Those of the request's `nodes` in which another node has changed."""
    calls: list[WorkerCall] = []
    """The worker's calls that are not among the request's `calls`."""
    look_for: list[str] = []
    """The folders, under the data root, that queued jobs read in place. A call whose `sees` does
    not answer for all of them is not held."""


class Started(Resource):
    """The ranks are about to train. Epochs and checkpoints beyond this point are void."""

    type: Literal["started"] = "started"
    """The kind of report."""
    epochs_done: Count
    """The epochs that are complete."""
    progress: Progress
    """The step that training goes on from."""
    check: Check | None = None
    """What a check of the job's own code found, if the ranks made one."""
    voids: bool = True
    """False for a script with a checkpoint: nothing is void, and repeated epochs are replaced."""
    hub_commit: str | None = None
    """The commit that `model.repo` was at."""


class EpochEnded(Resource):
    """Becomes an `epoch` event."""

    type: Literal["epoch"] = "epoch"
    """The kind of report."""
    epoch: Epoch
    """The epoch's record."""
    progress: Progress
    """Becomes the job's progress, with no event of its own."""


class Stepped(Resource):
    """A point of the curve. It takes the place of any earlier one of its step, or a script's
    adds to that."""

    type: Literal["step"] = "step"
    """The kind of report."""
    point: StepPoint
    """The point."""
    voids_after: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    """The points so far that lie beyond this step are void. Only a script's first points tell
    where it has gone on from."""


class Progressed(Resource):
    """Becomes a `progress` event."""

    type: Literal["progress"] = "progress"
    """The kind of report."""
    progress: Progress
    """How far training has come."""


class Warned(Resource):
    """Becomes a `warning` event."""

    type: Literal["warning"] = "warning"
    """The kind of report."""
    warning: JobWarning
    """The warning."""


class Logged(Resource):
    """Output of a rank."""

    type: Literal["log"] = "log"
    """The kind of report."""
    rank: Annotated[int, Field(ge=0, lt=MAX_DEVICES)]
    """The rank that wrote it."""
    text: str
    """Whole lines, each with its newline."""


class Released(Resource):
    """Every process is gone, so the devices may go to another job while the results are sent."""

    type: Literal["released"] = "released"
    """The kind of report."""


Outcome = Literal[
    "succeeded",
    "stopped",
    "failed",
    "crashed",
    "out_of_memory",
    "out_of_disk",
    "machine_fault",
    "declined",
]


class Exited(Resource):
    """The last report: every process is gone, and every file has been sent."""

    type: Literal["exit"] = "exit"
    """The kind of report."""
    outcome: Outcome
    """`stopped`: on an order, or because the worker is leaving. `failed`: the job's own error,
    which is not retried. `crashed`: a fault of the machinery, which counts towards
    `max_attempts`. `out_of_memory`: smaller micro-batches may fit. `out_of_disk`: its files did
    not fit, though the worker has room for others. `machine_fault`: a disk or a device failed under
    it, and is withdrawn. `declined`: the worker had such a problem already, and began nothing."""
    error: JobError | None = None
    """Given with all but the first two outcomes."""
    reason: str | None = None
    """Why a job that succeeded ended before its last epoch."""
    peer_lost: bool = False
    """This is only the echo of another node's end, and counts only if no cause comes to light."""


Report = Annotated[
    Started | EpochEnded | Stepped | Progressed | Warned | Logged | Released | Exited,
    Field(discriminator="type"),
]


class ReportBatch(Resource):
    """Reports in order. The service skips those that it has already taken."""

    first: Count
    """The number of the first one. An assignment's reports are numbered from 0, with no gaps."""
    reports: Annotated[list[Report], Field(min_length=1, max_length=MAX_REPORTS_PER_BATCH)]
    """The reports."""
