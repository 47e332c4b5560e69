"""Completes a script job, without reading any of its code."""

import posixpath
import re
from pathlib import PurePosixPath

from trainport.catalogue import IMAGE_SETS
from trainport.defaults.parallel import merged, resolve_parallel
from trainport.defaults.parts import given
from trainport.refusal import Refusal, suggest
from trainport.script_spec import (
    HIDDEN,
    ResolvedScriptJob,
    ScriptJobSpec,
    ScriptSpec,
    is_local,
    keep_rules,
)
from trainport.spec import DatasetSpec, ParallelSpec, ResolvedParallel, ResumeRequest

_SET_FOR_IT = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|CUDA_VISIBLE_DEVICES"
    r"|TRAINPORT_((DATASET|OUTPUT|CHECKPOINT)_DIR|REPORT_PIPE|JOB_ID|ATTEMPT)"
)


def resolve_script(job: ScriptJobSpec) -> ResolvedScriptJob:
    script = job.script
    _check_source(script)
    _check_env(script.env)
    if any(re.match(r"\s*(-e|--editable)", line) for line in script.requirements):
        detail = "An editable install would not outlive the job's folder. Leave out `-e`."
        raise Refusal("script.requirements", detail)
    if job.dataset:
        _check_dataset(job.dataset)
    _check_keep(script.keep or [])
    workdir = script.workdir and str(_inside_project("script.workdir", script.workdir))
    completed = {
        "env": dict.fromkeys(script.env, HIDDEN),
        "env_from": None,
        "workdir": workdir,
        "inputs": _inputs(script.inputs or {}, workdir) or None,
    }
    filled = {"script": script.model_copy(update=completed), "parallel": _parallel(job.parallel)}
    return ResolvedScriptJob.model_validate(dict(job) | filled)


def revise_script(job: ResolvedScriptJob, changes: ResumeRequest) -> ResolvedScriptJob:
    for field in ("epochs", "max_steps", "micro_batch_size"):
        if getattr(changes, field):
            detail = "A script decides this itself. Resume without it, or submit a new job."
            raise Refusal(field, detail)
    if changes.parallel is None:
        return job
    return job.model_copy(update={"parallel": _parallel(merged(job.parallel, changes.parallel))})


def _parallel(parallel: ParallelSpec) -> ResolvedParallel:
    if parallel.dp_api != "module":
        raise Refusal("parallel.dp_api", "A script wraps its own model. Remove this.")
    if parallel.strategy == "fsdp":
        detail = "A script shards its own model. Use ddp, which starts it under torchrun."
        raise Refusal("parallel.strategy", detail)
    return resolve_parallel(parallel)


def _check_source(script: ScriptSpec) -> None:
    if bool(script.code) == bool(script.bundle):
        raise Refusal(
            "script.code",
            "Give either `code`, the source text, or `bundle` and `entrypoint`. `trainport submit` "
            "fills in the first from `code_file`, and the second from --bundle.",
        )
    if script.code and script.entrypoint:
        raise Refusal("script.entrypoint", "This names a file in a bundle. With `code`, remove it.")
    path = PurePosixPath(script.entrypoint or "")
    is_file = path.suffix == ".py" and not path.is_absolute() and ".." not in path.parts
    is_module = path.suffix != ".sh" and all(map(str.isidentifier, str(path).split(".")))
    if script.bundle and not (is_file or is_module):
        raise Refusal(
            "script.entrypoint",
            "Name a Python file inside the bundle, such as `train.py`, or a module, such as "
            "`pkg.train`. Its arguments go in script.args.",
        )


def _inside_project(field: str, given: str, advice: str = "") -> PurePosixPath:
    path = PurePosixPath(given)
    if path.is_absolute() or ".." in path.parts or given.partition("/")[0] == "~":
        detail = f"A path starts at the project's root, and cannot leave it. {advice}"
        raise Refusal(field, detail.strip())
    if "\\" in given or any(len(part.encode()) > 255 for part in path.parts):
        raise Refusal(field, "Separate its folders with `/`, each of at most 255 bytes.")
    return path


def _inputs(inputs: dict[str, str], workdir: str | None) -> dict[str, str]:
    """With each path in its shortest spelling."""
    spelt: dict[str, str] = {}
    for place, source in inputs.items():
        field = f"script.inputs.{place}"
        meant = posixpath.normpath(posixpath.join(workdir or "", place))
        advice = (
            "For a script that reads `../data`, bundle the folder above it, name its own as "
            "script.workdir, and put the input at `data`."
            if meant.startswith(("..", "/", "~"))
            else f"Write {meant!r}."
        )
        path = str(_inside_project(field, place, advice))
        if path in spelt or f"{path}/" in spelt:
            raise Refusal(field, "Another input has this path already. Remove one of them.")
        if is_local(source) or ".." in source.split("/"):
            raise Refusal(
                field,
                "Give the id of a file, a dataset or a job, or a path that starts at the data "
                "root. `trainport run`, `trainport submit` and the client's `with_inputs` upload "
                "a path of your own.",
            )
        spelt[path + "/" * place.endswith("/")] = posixpath.normpath(source)
    return spelt


def _check_keep(patterns: list[str]) -> None:
    for index, pattern in enumerate(patterns):
        field = f"script.keep.{index}"
        _inside_project(field, pattern.lstrip("!/").replace("\\", ""))
        try:
            keep_rules([pattern])
        except (ValueError, re.error):
            detail = "Write a pattern as in `.gitignore`, such as `*.pt`, `out/` or `!tmp/`."
            raise Refusal(field, detail) from None


def _check_env(env: dict[str, str]) -> None:
    for name, value in env.items():
        if _SET_FOR_IT.fullmatch(name):
            raise Refusal(f"script.env.{name}", "Trainport sets this itself. Remove it.")
        if value == HIDDEN:
            detail = (
                "This is how a job shows a value that it hides. Give the real one again, or name "
                "a job of your own that has it in script.env_from."
            )
            raise Refusal(f"script.env.{name}", detail)


def _check_dataset(dataset: DatasetSpec) -> None:
    if dataset.id and dataset.name:
        raise Refusal("dataset.name", "Give a name or an upload's id, not both.")
    if not dataset.id and dataset.name not in IMAGE_SETS:
        raise Refusal(
            "dataset.name",
            "A script is given files: an upload, by its id, or one of torchvision's sets. To make "
            f"its own data, remove `dataset`. {suggest(dataset.name or '', IMAGE_SETS)}",
        )
    for option in given(dataset):
        if option not in ("id", "name"):
            detail = "A script gets the whole dataset as files. Remove this, or use script.args."
            raise Refusal(f"dataset.{option}", detail)
