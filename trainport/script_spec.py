"""A job that is a whole script of the user's, and the unions of the two kinds of job."""

import re
import warnings
from copy import copy
from re import _parser  # type: ignore[attr-defined]
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, TypeAdapter

from trainport.reporting import MAX_NAME_CHARACTERS
from trainport.spec import (
    OPTION,
    Code,
    DatasetSpec,
    FileId,
    JobId,
    JobSpec,
    Name,
    ParallelSpec,
    ResolvedParallel,
    ResolvedSpec,
    Strict,
)

if TYPE_CHECKING:
    from pathspec import PathSpec

HIDDEN = "[hidden]"
SHORTEST_HIDDEN = 6
SCRIPT_JOB = "script job"
MAX_INPUTS = 50

SourceKind = Literal["file", "dataset", "job", "path"]
_SOURCE = re.compile(
    r"(?P<file>file_[0-9a-f]{20})|(?P<dataset>ds_[0-9a-f]{20})|(?P<job>job_[0-9a-f]{20}(?:/.*)?)"
)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


def kind_of_source(source: str) -> SourceKind:
    found = _SOURCE.fullmatch(source)
    return cast(SourceKind, found.lastgroup) if found else "path"


def is_local(source: str) -> bool:
    """A path on the caller's own machine, which the client uploads."""
    return source.partition("/")[0] in (".", "..", "~", "")


def is_meant_unpacked(place: str, upload_name: str) -> bool | None:
    """By the names, as a `.pt` or an `.npz` is a zip too. None if only the content can tell."""
    if _ARCHIVE.search(place) or upload_name.endswith((".pth.tar", ".pt.tar")):
        return False
    return bool(_ARCHIVE.search(upload_name)) if "." in upload_name else None


def keep_rules(patterns: list[str]) -> "PathSpec[Any]":
    from pathspec import PathSpec  # Here, as it would slow the start of every command.

    return PathSpec.from_lines("gitignore", [re.sub(r"^(!?)\./", r"\1/", p) for p in patterns])


def _number_as_text(value: Any) -> Any:
    """YAML reads the 3 in `[--epochs, 3]` as a number."""
    if isinstance(value, bool):
        raise ValueError('Put it in quotes, spelled as the script expects, such as "false"')
    return str(value) if type(value) in (int, float) else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("No process can be given a NUL. Remove it")
    return text


def _one_group(pattern: str) -> str:
    # Only parsed, which takes linear time. Compiling wide ranges of characters does not.
    try:
        with warnings.catch_warnings(action="ignore"):
            groups = _parser.parse(pattern).state.groups - 1
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise ValueError(f"This is not a regular expression of Python: {error}") from None
    if groups != 1:
        raise ValueError(
            f"It has {groups} groups. Put exactly one around the number, as in `acc=([0-9.]+)`, "
            "and write any other as (?:...)"
        )
    return pattern


Word = Annotated[
    str, Field(max_length=30_000), BeforeValidator(_number_as_text), AfterValidator(_without_nul)
]
Variable = Annotated[str, Field(pattern="^[A-Za-z_][A-Za-z0-9_]{0,199}$")]
Requirement = Annotated[str, Field(min_length=1, max_length=2000, pattern=r"^[^\x00-\x1f\x7f]*$")]
Source = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f\x7f]*$")]
MetricName = Annotated[Name, Field(max_length=MAX_NAME_CHARACTERS)]
MetricPattern = Annotated[str, Field(max_length=500), AfterValidator(_one_group)]


class ScriptSpec(Strict):
    """A training program of your own. It runs under `torchrun` with `ddp`, and otherwise as one
    process that sees the job's devices. Its exit code decides."""

    code: Code | None = OPTION
    """The source text of a Python file, which runs as `script.py`."""
    bundle: FileId | None = OPTION
    """In place of `code`: a zip or tar of a project, sent to `POST /v1/files`."""
    entrypoint: Name | None = OPTION
    """With `bundle`: the file to run, such as `train.py`, or a module, such as `pkg.train`."""
    workdir: Name | None = OPTION
    """The folder of the project to run in. `entrypoint` is looked for there first."""
    inputs: Annotated[dict[Name, Source], Field(max_length=MAX_INPUTS)] | None = OPTION
    """What to put at these paths, which start at the project's root: a file's id, of which an
    archive is unpacked; a dataset's id; a job's id for its artifacts, or `JOB/NAME` for some of
    them; or a path under the data root."""
    keep: Annotated[list[Name], Field(max_length=100)] | None = OPTION
    """Patterns as in `.gitignore`, for the files that become artifacts. By default they are all
    that the script makes or changes in its project, but for caches. What a pattern with `!`
    matches is not stored for later attempts either."""
    args: Annotated[list[Word], Field(max_length=1000)] = []
    """Its arguments, one for each word. No shell reads them."""
    env: Annotated[dict[Variable, Word], Field(max_length=200)] = {}
    """More environment variables. Their values are never shown again."""
    env_from: JobId | None = OPTION
    """A job of your own, from which each value of `env` that is given as `[hidden]` is taken."""
    requirements: Annotated[list[Requirement], Field(max_length=500)] = []
    """Lines as in a `requirements.txt`. pip installs them on top of the worker's own packages, in
    an environment that later jobs reuse."""
    metric_patterns: Annotated[dict[MetricName, MetricPattern], Field(max_length=20)] = {}
    """For `epoch`, `loss`, `val_loss` or a metric of your own: a regular expression whose one
    group finds the number in a printed line. It replaces the default for that name."""
    grace_seconds: Annotated[float, Field(ge=0, le=600)] = 10
    """The time between SIGTERM and SIGKILL when the job is cancelled, paused or preempted."""

    def sources(self, kind: SourceKind) -> dict[str, str]:
        """Those of `inputs` that are of this kind, by field."""
        return {
            f"script.inputs.{place}": source
            for place, source in (self.inputs or {}).items()
            if kind_of_source(source) == kind
        }


def _as_in_any_job(name: str) -> Any:
    return copy(JobSpec.model_fields[name])


class ScriptJobSpec(Strict):
    """A job that runs a script. What it trains, and for how long, is the script's own affair."""

    script: ScriptSpec
    """The program."""
    dataset: DatasetSpec | None = None
    """An upload's id, or one of torchvision's sets, to be put in `TRAINPORT_DATASET_DIR`."""
    parallel: ParallelSpec = _as_in_any_job("parallel")

    name: Name | None = _as_in_any_job("name")
    tags: list[Name] = _as_in_any_job("tags")
    priority: int = _as_in_any_job("priority")
    max_attempts: Annotated[int, Field(ge=1, le=1000)] = 1
    """The job fails once this many attempts have been lost with their worker or to a signal. An
    exit code other than 0 is never retried."""
    timeout_seconds: float | None = _as_in_any_job("timeout_seconds")
    stall_seconds: Annotated[float, Field(ge=1, le=1e9)] | None = None
    """Fail as `stalled` when the script prints and reports nothing for this long."""
    checkpoint_every_seconds: Annotated[float, Field(ge=0.1, le=1e9)] = 60
    """How often the project folder and `TRAINPORT_CHECKPOINT_DIR` are stored, if they changed."""
    webhook: str | None = _as_in_any_job("webhook")

    @property
    def runs_code(self) -> Literal[True]:
        return True


class ResolvedScriptJob(ScriptJobSpec):
    """A script job with every default filled in, and with the values of `env` hidden."""

    parallel: ResolvedParallel


def _kind(job: Any) -> str:
    is_script = "script" in job if isinstance(job, dict) else isinstance(job, ScriptJobSpec)
    return SCRIPT_JOB if is_script else "training job"


AnyJob = Annotated[
    Annotated[JobSpec, Tag("training job")] | Annotated[ScriptJobSpec, Tag(SCRIPT_JOB)],
    Discriminator(_kind),
]
AnyResolved = Annotated[
    Annotated[ResolvedSpec, Tag("training job")] | Annotated[ResolvedScriptJob, Tag(SCRIPT_JOB)],
    Discriminator(_kind),
]
ANY_JOB: TypeAdapter[AnyJob] = TypeAdapter(AnyJob)
ANY_RESOLVED: TypeAdapter[AnyResolved] = TypeAdapter(AnyResolved)
