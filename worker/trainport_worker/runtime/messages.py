"""What the agent and a rank say to each other, as lines of JSON over a socket."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from trainport.kinds import STRATEGIES, Strategy
from trainport.manifest import Manifest
from trainport.protocol import (
    EpochEnded,
    Exited,
    Logged,
    NamedFile,
    Outcome,
    Progressed,
    ProjectFile,
    Started,
    Stepped,
    Warned,
)
from trainport.resources import JobError
from trainport.script_spec import ResolvedScriptJob
from trainport.spec import Accelerator, ResolvedSpec
from trainport_worker.runtime.cache import Cache


class LocalDataset(BaseModel):
    manifest: Manifest
    files: dict[str, Path]
    folder: Path | None = None
    """Where the images are, if they are read in place."""


class LocalScriptFiles(BaseModel):
    """An assignment's `script_files`, once they have been fetched."""

    project: list[ProjectFile]
    inherited: list[NamedFile]
    contents: Path
    """A folder with the files of both, named by their SHA-256."""
    upload_names: dict[str, str]
    datasets: dict[str, LocalDataset]
    data_root: Path | None


class LocalFiles(BaseModel):
    """What an assignment names, once it has been fetched."""

    checkpoint: list[Path] = []
    """All its parts in order, on every node."""
    dataset: LocalDataset | None = None
    validation: LocalDataset | None = None
    weights: Path | None = None
    parent_metadata: Path | None = None
    bundles: dict[str, Path] = {}
    """The archives of the user's code, and the uploads among a script's inputs, by their ids."""
    script: LocalScriptFiles | None = None


class ModelRequest(BaseModel):
    kind: Literal["export", "merge"]
    metadata: Path
    weights: Path
    bundles: dict[str, Path] = {}
    data_root: Path | None = None
    threads: int
    result: Path


class JobRequest(BaseModel):
    """All that is needed to load a job's data and model."""

    spec: ResolvedSpec
    threads: int
    files: LocalFiles
    scratch_dir: Path
    datasets_dir: Path
    data_root: Path | None
    cache: Cache


class EstimateRequest(JobRequest):
    accelerator: Accelerator
    has_bf16: bool


class EvaluationRequest(JobRequest):
    first_weights: Path | None
    """Those that a language model's job started from, unless they were the repository's."""


class Network(BaseModel):
    """Where the ranks of other workers reach this one's."""

    host: str
    interface: str


class RankRequest(JobRequest):
    """The first line that a rank reads."""

    job_id: str
    strategy: Strategy
    accelerator: Accelerator
    devices: int
    """On all the job's workers together."""
    rank: int
    local_rank: int
    network: Network | None = None
    """Only for a job on several workers."""
    stop_after_epoch: int | None = None

    @property
    def world_size(self) -> int:
        return STRATEGIES[self.strategy].ranks(self.devices)


class ScriptRequest(BaseModel):
    """The first line that the host of a script reads."""

    job_id: str
    attempt: int
    spec: ResolvedScriptJob
    env: dict[str, str] = Field(repr=False)
    strategy: Strategy
    nodes: int
    node: int
    ranks: list[int]
    network: Network | None
    threads: int
    files: LocalFiles
    last_checkpoint: int
    """The highest number among the stored ones, whole or not; 0 for none."""
    scratch_dir: Path
    datasets_dir: Path
    cache: Cache


class Control(BaseModel):
    """Every later line."""

    threads: int
    stop: bool
    meet_at: tuple[str, int] | None = None
    """Rank 0's host and port, once the ranks of all workers have arrived."""


class Beat(BaseModel):
    """The rank is alive. While it is `busy`, silence is no stall."""

    type: Literal["beat"] = "beat"
    busy: bool = False


class Arrived(BaseModel):
    """The rank is ready to connect to those of other workers, and waits for `Control.meet_at`."""

    type: Literal["arrived"] = "arrived"
    port: int | None = None
    """Where rank 0 listens."""


class Joined(BaseModel):
    """The rank is connected to all the others."""

    type: Literal["joined"] = "joined"


class Restored(BaseModel):
    """The rank has no more use for the checkpoint that it resumed from."""

    type: Literal["restored"] = "restored"


class CheckpointWritten(BaseModel):
    """The file is the agent's from now on, and is gone from `path` once stored or given up."""

    type: Literal["checkpoint"] = "checkpoint"
    path: Path
    epoch: int
    step: int
    repeat: int = 0
    part: int = 0
    parts: int = 1
    """In a sharded job every rank writes a part, with the same `epoch`, `step` and `repeat`."""


class ProjectFrozen(BaseModel):
    """A version of a script's project. The folder is gone once that is stored or given up."""

    type: Literal["project"] = "project"
    folder: Path


class Finished(BaseModel):
    """A rank's last word. Rank 0 speaks for the job, the others only for their own part."""

    type: Literal["finished"] = "finished"
    exit: Exited
    artifacts: list[Path] = []
    peer_lost: bool = False
    """The error is only the echo of another rank's."""


STOPPED = Finished(exit=Exited(outcome="stopped"))
SUCCEEDED = Finished(exit=Exited(outcome="succeeded"))


def failure(
    outcome: Outcome, code: str, message: str, rank: int | None = None, traceback: str | None = None
) -> Finished:
    error = JobError(code=code, message=message, rank=rank, traceback=traceback)
    return Finished(exit=Exited(outcome=outcome, error=error))


_ForTheService = Started | EpochEnded | Stepped | Progressed | Warned | Logged
_ForTheAgent = Beat | Arrived | Joined | Restored | CheckpointWritten | ProjectFrozen | Finished
RankMessage = _ForTheService | _ForTheAgent
RANK_MESSAGE: TypeAdapter[RankMessage] = TypeAdapter(
    Annotated[RankMessage, Field(discriminator="type")]
)


def encode(message: BaseModel) -> bytes:
    return message.model_dump_json().encode() + b"\n"
