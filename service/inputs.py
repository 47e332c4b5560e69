"""What a job reads: datasets, a file of weights, and the model of its `init_from`."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from sqlmodel import Session, col, select

from service import data_root
from service.change import Change
from service.errors import Rejection, quoted
from service.results import CARD, WEIGHTS, model_files
from service.storage import Storage
from service.tables import (
    ArtifactRow,
    DatasetRow,
    InheritedRow,
    InputRow,
    JobRow,
    UserFileRow,
)
from trainport.defaults import resolve
from trainport.manifest import Manifest
from trainport.protocol import StoredDataset, StoredFile
from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport.spec import MAX_SEED, JobSpec, ResolvedSpec

_WEIGHTS_FIELD = "model.weights"
_ROLES = {"dataset.id": "dataset", "dataset.validation": "validation"}


@dataclass(frozen=True)
class Checked:
    spec: ResolvedSpec
    warnings: list[JobWarning]


def check(session: Session, submitted: JobSpec, *, storage: Storage, root: Path | None) -> Checked:
    """Look up all that a spec names and fill in its defaults, or raise `Refusal`."""
    manifests: dict[str, Manifest] = {}
    for field, input_id in _named(submitted).items():
        if field == _WEIGHTS_FIELD:
            _check_weights(session, storage, input_id)
        else:
            manifests[input_id] = _manifest(session, root, field, input_id)
    parent = None
    if submitted.init_from:
        _parent_files(session, submitted.init_from)
        parent = ResolvedSpec.model_validate(session.get_one(JobRow, submitted.init_from).spec)
    warnings: list[JobWarning] = []
    seed = secrets.randbelow(MAX_SEED + 1)
    spec = resolve(
        submitted, drawn_seed=seed, manifests=manifests, parent=parent, warn=warnings.append
    )
    return Checked(spec, warnings)


def attach(change: Change, job: JobRow, spec: ResolvedSpec) -> None:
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
    if spec.init_from:
        session.add_all(
            InheritedRow(job_id=job.id, **row.model_dump(exclude={"job_id"}))
            for row in _parent_files(session, spec.init_from)
        )


def require_present(session: Session, spec: ResolvedSpec) -> None:
    if gone := _first_gone(session, spec):
        detail = (
            f"The job's {gone[0]}, {gone[1]}, has been deleted, so it cannot go on. Send it again "
            "and submit a new job, with init_from to keep what this one has learnt."
        )
        raise Rejection(409, "input_deleted", detail)


def describe(
    session: Session, job_id: str, spec: ResolvedSpec, url: str
) -> dict[str, StoredDataset | StoredFile]:
    """The fields of an `Assignment` that name its inputs. Each file lies at `url`/role/name."""
    found: dict[str, StoredDataset | StoredFile] = {}
    for field, role in _ROLES.items():
        if dataset_id := _named(spec).get(field):
            row = session.get_one(DatasetRow, dataset_id)
            assert row.manifest is not None
            path = row.path if row.facts.in_place else None
            found[role] = stored_dataset(row.manifest, f"{url}/{role}", path)
    for name, file in _model(session, job_id, spec).items():
        found["weights" if name == WEIGHTS else "parent_card"] = StoredFile(
            url=f"{url}/model/{name}", sha256=file.sha256, size_bytes=file.size_bytes
        )
    return found


def file_id(session: Session, job_id: str, role: str, name: str) -> str:
    """The stored file behind one of the URLs that `describe` gives."""
    spec = ResolvedSpec.model_validate(session.get_one(JobRow, job_id).spec)
    by_name: dict[str, str] = {}
    if role == "model":
        by_name = {name: row.file_id for name, row in _model(session, job_id, spec).items()}
    for field, input_id in _named(spec).items():
        if _ROLES.get(field) == role:
            query = select(col(DatasetRow.file_ids)).where(DatasetRow.id == input_id)
            by_name = session.exec(query).one()
    if name not in by_name:
        detail = f"The job has no input {quoted(f'{role}/{name}')}. Use its assignment's URLs."
        raise Rejection(404, "not_found", detail)
    return by_name[name]


def stored_dataset(manifest: Manifest, url: str, path: str | None = None) -> StoredDataset:
    files = {name: StoredFile(url=f"{url}/{name}", **dict(f)) for name, f in manifest.files.items()}
    return StoredDataset(manifest=manifest, files=files, path=path)


def _named(spec: JobSpec) -> dict[str, str]:
    """The ids of the uploads that a spec needs, by field."""
    # With init_from, `weights` only says where the parent began.
    weights = spec.model.weights if spec.model and not spec.init_from else None
    given = {
        "dataset.id": spec.dataset.id,
        "dataset.validation": spec.dataset.validation,
        _WEIGHTS_FIELD: weights,
    }
    return {
        field: value
        for field, value in given.items()
        if isinstance(value, str) and value.startswith(("ds_", "file_"))
    }


def _model(
    session: Session, job_id: str, spec: ResolvedSpec
) -> dict[str, InheritedRow | UserFileRow]:
    if spec.init_from:
        return {
            name: session.get_one(InheritedRow, {"job_id": job_id, "name": name})
            for name in (WEIGHTS, CARD)
        }
    weights = _named(spec).get(_WEIGHTS_FIELD)
    return {WEIGHTS: session.get_one(UserFileRow, weights)} if weights else {}


def _first_gone(session: Session, spec: ResolvedSpec) -> tuple[str, str] | None:
    for field, input_id in _named(spec).items():
        key = col(UserFileRow.id if field == _WEIGHTS_FIELD else DatasetRow.id)
        if session.exec(select(key).where(key == input_id)).first() is None:
            return field, input_id
    return None


def _unknown(field: str, input_id: str) -> Refusal:
    kind = "file" if field == _WEIGHTS_FIELD else "dataset"
    return Refusal(field, f"There is no {kind} {input_id}. GET /v1/{kind}s lists the {kind}s.")


def _manifest(session: Session, root: Path | None, field: str, dataset_id: str) -> Manifest:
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


def _check_weights(session: Session, storage: Storage, given: str) -> None:
    row = session.get(UserFileRow, given)
    if row is None:
        raise _unknown(_WEIGHTS_FIELD, given)
    try:
        with safe_open(storage.path(row.file_id), "numpy"):  # Reads only the header.
            pass
    except FileNotFoundError:
        raise _unknown(_WEIGHTS_FIELD, given) from None
    except (SafetensorError, OSError):
        raise Refusal(
            _WEIGHTS_FIELD,
            f"{quoted(row.name)} is not a whole safetensors file. A .pth is never unpickled here; "
            "convert it with safetensors.torch.save_file(torch.load('model.pth', "
            "weights_only=True), 'model.safetensors') and send that.",
        ) from None


def _parent_files(session: Session, job_id: str) -> tuple[ArtifactRow, ArtifactRow]:
    try:
        return model_files(session, job_id)
    except Rejection as rejection:
        raise Refusal("init_from", rejection.detail) from None
