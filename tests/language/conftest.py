import itertools
import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.in_process import request_for
from tests.support.language import write_language_model
from trainport.defaults import place, resolve
from trainport.files import sha256_of
from trainport.manifest import TABLE_FILE, Column, Manifest, ManifestFile
from trainport.spec import JobSpec
from trainport_worker.data import load_data
from trainport_worker.models import initial_model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.tasks import TASKS

UPLOAD = "ds_" + "0" * 20


def stored(rows, path):
    """Rows in their stored form, without the seconds that the reader's process takes to start."""
    names = list(rows[0])
    formats = {
        name: "messages" if name != "tools" and isinstance(rows[0][name], list) else None
        for name in names
    }
    cells = [
        {n: json.dumps(v) if isinstance(v, list) else v for n, v in row.items()} for row in rows
    ]
    pq.write_table(pa.Table.from_pylist(cells), path)
    manifest = Manifest(
        kind="table",
        layout="chat",
        rows=len(rows),
        columns=[
            Column(name=n, type="text", format=formats[n], missing=0, distinct=2) for n in names
        ],
        files={TABLE_FILE: ManifestFile(sha256=sha256_of(path), size_bytes=1)},
    )
    return LocalDataset(manifest=manifest, files={TABLE_FILE: path})


@pytest.fixture
def set_up(tmp_path):
    """A job's parts in this process, for a model made with `options`."""
    numbers = itertools.count()

    def parts(rows, *, dataset=None, model=None, build=False, **options):
        folder = tmp_path / str(next(numbers))
        write_language_model(folder / "model", **options)
        upload, warnings = stored(rows, folder / TABLE_FILE), {}
        asked = JobSpec(
            dataset={"id": UPLOAD, "validation": 0} | (dataset or {}),
            model={"name": "huggingface", "repo": "model"} | (model or {}),
        )
        spec = resolve(asked, drawn_seed=1, manifests={UPLOAD: upload.manifest})
        spec = place(spec, devices=1, accelerator="cpu", has_bf16=False)
        context = Context(
            request_for(spec, folder, upload, folder), Hardware(), warnings.__setitem__
        )
        job = SimpleNamespace(data=load_data(context), warnings=warnings, folder=folder / "model")
        if build:
            job.task = TASKS[job.data.task](job.data, context)
            job.model = initial_model(job.task.metadata, context)
            job.task.inspect(job.model)
        return job

    return parts
