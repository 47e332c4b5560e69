"""What a job reads: datasets, bundles, weights, and what it takes over from another job."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlmodel import Session, col, select

from trainport.defaults import resolve, resolve_script
from trainport.defaults.built_in import BUILT_IN
from trainport.defaults.lineage import OVERLAP, inherit, overlap_warning
from trainport.kinds import is_language
from trainport.manifest import Manifest
from trainport.protocol import ScriptFiles, StoredDataset, StoredFile
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.script_spec import (
    ANY_RESOLVED,
    HIDDEN,
    AnyJob,
    AnyResolved,
    ResolvedScriptJob,
    ScriptJobSpec,
    is_meant_unpacked,
)
from trainport.spec import MAX_SEED, JobSpec, ResolvedSpec
from trainport_service.data import data_root
from trainport_service.database.change import Change
from trainport_service.errors import Rejection, quoted
from trainport_service.jobs import input_files, script_files, script_inputs
from trainport_service.jobs.results import WEIGHTS, model_files
from trainport_service.storage import Storage
from trainport_service.tables import (
    ArtifactRow,
    DatasetRow,
    FileRow,
    InheritedRow,
    InputRow,
    JobRow,
    UserFileRow,
)

_WEIGHTS_FIELD = "model.weights"
_SCRIPT_INPUTS = "script.inputs."
_ROLES = {"dataset.id": "dataset", "dataset.validation": "validation"}


@dataclass(frozen=True)
class Checked:
    spec: ResolvedSpec
    warnings: list[JobWarning]


@dataclass(frozen=True)
class CheckedScript:
    spec: ResolvedScriptJob
    warnings: tuple[JobWarning, ...] = ()


def check(session: Session, submitted: JobSpec, *, storage: Storage, root: Path | None) -> Checked:
    """Look up all that a spec names and fill in its defaults, or raise `Refusal`."""
    _refuse_upload_by_name(session, submitted.dataset.name)
    parent, parent_warnings = None, []
    if submitted.init_from:
        _parent_files(session, submitted.init_from)
        row = session.get_one(JobRow, submitted.init_from)
        parent, parent_warnings = ResolvedSpec.model_validate(row.spec), row.warnings
    manifests = _look_up(
        session, inherit(submitted, parent) if parent else submitted, storage, root
    )
    warnings: list[JobWarning] = []
    seed = secrets.randbelow(MAX_SEED + 1)
    spec = resolve(
        submitted, drawn_seed=seed, manifests=manifests, parent=parent, warn=warnings.append
    )
    overlapped = any(warning.code == OVERLAP for warning in parent_warnings)
    if parent and (overlap := overlap_warning(spec, parent, overlapped)):
        warnings.append(overlap)
    return Checked(spec, warnings)


def check_script(
    session: Session, submitted: ScriptJobSpec, *, storage: Storage, root: Path | None
) -> CheckedScript:
    _refuse_upload_by_name(session, submitted.dataset.name if submitted.dataset else None)
    spec = resolve_script(submitted)
    _look_up(session, spec, storage, root)
    script = spec.script
    script_inputs.check(session, script, root)
    if script.bundle and script.workdir:
        bundle = session.get_one(UserFileRow, script.bundle).file_id
        input_files.check_workdir(script.workdir, storage.examined(bundle, input_files.folders_of))
    return CheckedScript(spec)


def needs_worker_check(spec: AnyResolved) -> bool:
    """Only a worker can try a user's code, or put chats through a model's template."""
    return isinstance(spec, ResolvedSpec) and (spec.runs_code or is_language(spec.task))


def shown_spec(job_id: str, spec: dict[str, Any]) -> dict[str, Any]:
    """A job's spec with no value of `env` in it, which its owner can still submit as it is."""
    if not spec.get("script", {}).get("env"):
        return spec
    hidden = {"env": dict.fromkeys(spec["script"]["env"], HIDDEN), "env_from": job_id}
    return spec | {"script": spec["script"] | hidden}


def with_hidden_env(
    session: Session, owner: str, submitted: ScriptJobSpec, key: str | None
) -> ScriptJobSpec:
    """Fill in the values from `env_from`. Not even an admin gets another's: code can print them."""
    script = submitted.script
    if not script.env_from or HIDDEN not in script.env.values():
        return submitted
    own = select(col(JobRow.submitted_spec)).where(JobRow.owner == owner)
    # A repeat finds them in the job that it made, as the one that it names may be gone by now.
    source = session.exec(own.where(JobRow.idempotency_key == key)).first() if key else None
    source = source or session.exec(own.where(JobRow.id == script.env_from)).first() or {}
    known = source.get("script", {}).get("env", {})
    env = {
        name: known.get(name, HIDDEN) if value == HIDDEN else value
        for name, value in script.env.items()
    }
    return submitted.model_copy(update={"script": script.model_copy(update={"env": env})})


def _look_up(
    session: Session, spec: AnyJob, storage: Storage, root: Path | None
) -> dict[str, Manifest]:
    """Checks each upload that the spec names, and returns the datasets' manifests."""
    manifests: dict[str, Manifest] = {}
    for field, input_id in _named(spec).items():
        if _is_dataset(field, input_id):
            manifests[input_id] = manifest_of(session, root, field, input_id)
        else:
            _check_file(session, storage, field, input_id)
    return manifests


def attach(change: Change, job: JobRow, spec: AnyResolved) -> None:
    """Tie a new job to its inputs, which may have been deleted since they were checked."""
    session = change.session
    if gone := _first_gone(session, spec):
        raise _unknown(*gone)
    input_ids = set(_named(spec).values())
    session.add_all(InputRow(input_id=input_id, job_id=job.id) for input_id in input_ids)
    if input_ids:
        places = select(DatasetRow.path, col(DatasetRow.facts))
        found = session.exec(places.where(col(DatasetRow.id).in_(input_ids)))
        job.folders = sorted({path for path, facts in found if path and facts.in_place})
    if isinstance(spec, ResolvedScriptJob):
        job.folders = sorted({*job.folders, *spec.script.sources("path").values()})
        script_inputs.inherit(session, job.id, spec.script)
    if isinstance(spec, ResolvedSpec) and spec.init_from:
        session.add_all(
            InheritedRow(job_id=job.id, **row.model_dump(exclude={"job_id"}))
            for row in _parent_files(session, spec.init_from)
        )


def require_present(session: Session, spec: AnyResolved) -> None:
    if gone := _first_gone(session, spec):
        detail = (
            f"The job's {gone[0]}, {gone[1]}, has been deleted, so it cannot go on. Send it again "
            "and submit a new job, with init_from to keep what this one has learnt."
        )
        raise Rejection(409, "input_deleted", detail)


@dataclass(frozen=True)
class Located:
    """Where the files lie that a job reads."""

    datasets: dict[str, DatasetRow]
    files: dict[tuple[str, str], FileRow | UserFileRow]
    """By role and name."""

    @property
    def file_ids(self) -> dict[tuple[str, str], str]:
        return {key: row.file_id for key, row in self.files.items()} | {
            (role, name): file_id
            for role, row in self.datasets.items()
            for name, file_id in row.file_ids.items()
        }

    def describe(self, prefix_of: Callable[[str], str]) -> dict[str, Any]:
        """The fields of `JobInputs`. A file's URL is its role's prefix and then its name."""
        found: dict[str, Any] = {"bundles": {}}
        for role, dataset in self.datasets.items():
            assert dataset.manifest is not None
            path = dataset.path if dataset.facts.in_place else None
            found[role] = stored_dataset(dataset.manifest, prefix_of(role), path)
        for (role, name), row in self.files.items():
            url = prefix_of(role) + name
            file = StoredFile(url=url, sha256=row.sha256, size_bytes=row.size_bytes)
            if role == "bundle":
                found["bundles"][name] = file
            else:
                found["weights" if name == WEIGHTS else "parent_metadata"] = file
        return found


def locate(session: Session, job_id: str | None, spec: AnyResolved) -> Located:
    """`job_id` is None for a dry run."""
    require_present(session, spec)
    located = Located({}, {})
    for field, input_id in _named(spec).items():
        if _is_dataset(field, input_id):
            located.datasets[_ROLES.get(field, input_id)] = session.get_one(DatasetRow, input_id)
        else:
            key = ("model", WEIGHTS) if field == _WEIGHTS_FIELD else ("bundle", input_id)
            located.files[key] = session.get_one(UserFileRow, input_id)
    if isinstance(spec, ResolvedSpec) and spec.init_from:
        inherited = select(InheritedRow).where(InheritedRow.job_id == job_id)
        rows = session.exec(inherited) if job_id else model_files(session, spec.init_from)
        located.files.update({("model", row.name): row for row in rows})
    return located


def describe(session: Session, job_id: str, spec: AnyResolved, url: str) -> dict[str, Any]:
    """The fields of an `Assignment` that name its inputs. Each file lies at `url`/role/name."""
    located = locate(session, job_id, spec)
    found = located.describe(lambda role: f"{url}/{role}/")
    if isinstance(spec, ResolvedScriptJob):
        found["script_files"] = ScriptFiles(
            project=script_files.saved(session, job_id),
            inherited=script_inputs.inherited(session, job_id),
            upload_names={
                row.id: row.name for row in located.files.values() if isinstance(row, UserFileRow)
            },
            datasets={key: found.pop(key) for key in {*spec.script.sources("dataset").values()}},
        )
    return found


def file_id(session: Session, job_id: str, role: str, name: str) -> str:
    """The stored file behind one of the URLs that `describe` gives."""
    spec = ANY_RESOLVED.validate_python(session.get_one(JobRow, job_id).spec)
    if found := locate(session, job_id, spec).file_ids.get((role, name)):
        return found
    detail = f"The job has no input {quoted(f'{role}/{name}')}. Use its assignment's URLs."
    raise Rejection(404, "not_found", detail)


def stored_dataset(manifest: Manifest, prefix: str, path: str | None = None) -> StoredDataset:
    files = {name: StoredFile(url=prefix + name, **dict(f)) for name, f in manifest.files.items()}
    return StoredDataset(manifest=manifest, files=files, path=path)


def _named(spec: AnyJob) -> dict[str, str]:
    """The ids of the uploads that a spec needs, by field."""
    if isinstance(spec, ScriptJobSpec):
        named = {
            "dataset.id": spec.dataset and spec.dataset.id,
            "script.bundle": spec.script.bundle,
            **spec.script.sources("file"),
            **spec.script.sources("dataset"),
        }
        return {field: value for field, value in named.items() if isinstance(value, str)}
    # With init_from, `weights` only says where the parent began.
    weights = spec.model.weights if spec.model and not spec.init_from else None
    given = {
        "dataset.id": spec.dataset.id,
        "dataset.validation": spec.dataset.validation,
        _WEIGHTS_FIELD: weights,
    } | {f"{field}.bundle": part.bundle for field, part in spec.custom_parts.items()}
    return {
        field: value
        for field, value in given.items()
        if isinstance(value, str) and value.startswith(("ds_", "file_"))
    }


def _is_dataset(field: str, input_id: str) -> bool:
    return field in _ROLES or (field.startswith(_SCRIPT_INPUTS) and input_id.startswith("ds_"))


def _refuse_upload_by_name(session: Session, name: str | None) -> None:
    if name is None or name in BUILT_IN or name == "custom":
        return
    named = select(DatasetRow.id).where(DatasetRow.name == name)
    if dataset_id := session.exec(named.order_by(col(DatasetRow.id).desc()).limit(1)).first():
        raise Refusal(
            "dataset.name",
            f"{quoted(name)} is an upload's name, and a job takes its id. For the newest of that "
            f'name, give {{"id": "{dataset_id}"}}.',
        )


def _first_gone(session: Session, spec: AnyResolved) -> tuple[str, str] | None:
    for field, input_id in _named(spec).items():
        key = col(DatasetRow.id if _is_dataset(field, input_id) else UserFileRow.id)
        if session.exec(select(key).where(key == input_id)).first() is None:
            return field, input_id
    return None


def _unknown(field: str, input_id: str) -> Refusal:
    kind = "dataset" if input_id.startswith("ds_") else "file"
    return Refusal(field, f"There is no {kind} {input_id}. GET /v1/{kind}s lists the {kind}s.")


def manifest_of(session: Session, root: Path | None, field: str, dataset_id: str) -> Manifest:
    row = session.get(DatasetRow, dataset_id)
    if row is None:
        raise _unknown(field, dataset_id)
    if row.error:
        raise Refusal(field, f"This dataset could not be read. {row.error.message}")
    if row.manifest is None:
        raise Refusal(
            field, f"It is still being read. GET /v1/datasets/{row.id}?wait=60 waits for that."
        )
    if row.path and row.stamp and (root is None or data_root.stamp(root / row.path) != row.stamp):
        raise Refusal(
            field,
            f"{quoted(row.path)} has changed, or is gone from the data root, since it was read. "
            "Register it again.",
        )
    return row.manifest


def _check_file(session: Session, storage: Storage, field: str, given: str) -> None:
    row = session.get(UserFileRow, given)
    if row is None or (uses := storage.examined(row.file_id, input_files.uses_of)) is None:
        raise _unknown(field, given)
    if field == _WEIGHTS_FIELD:
        input_files.check_weights(field, uses, row.name)
    elif not field.startswith(_SCRIPT_INPUTS):
        input_files.check_bundle(field, uses, row.name)
    elif is_meant_unpacked(field.removeprefix(_SCRIPT_INPUTS), row.name):
        input_files.check_archive(field, uses, row.name)


def _parent_files(session: Session, job_id: str) -> tuple[ArtifactRow, ArtifactRow]:
    try:
        return model_files(session, job_id)
    except Rejection as rejection:
        raise Refusal("init_from", rejection.detail) from None
